"""The commands. Each imports its work late, so that `--help` and a bad option never wait for torch."""

import logging
import os
import sys

import typer

from inde.artifacts.errors import IndeError
from inde.server.cli.options import with_options
from inde.server.settings import FitSettings, ImportSettings, InspectSettings, ServeSettings

app = typer.Typer(
    help="An OpenAI-compatible server that defends a chat model from the inside. "
    "Every option is also an INDE_* variable and a key of the TOML config.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


@app.command()
@with_options(ServeSettings)
def serve(settings: ServeSettings) -> None:
    """Serve a model, with its gate reading every prompt."""
    from inde.server.cli.serve import run_server

    run_server(settings)


@app.command()
@with_options(FitSettings)
def fit(settings: FitSettings) -> None:
    """Fit a bundle for a model. If interrupted, run it again to resume."""
    from inde.server.cli.fit import fit_bundle

    fit_bundle(settings)


@app.command("import")
@with_options(ImportSettings)
def import_(settings: ImportSettings) -> None:
    """Make a bundle from an r, v and W that were computed elsewhere."""
    from inde.server.cli.fit import import_bundle

    import_bundle(settings)


@app.command()
@with_options(InspectSettings)
def inspect(settings: InspectSettings) -> None:
    """Check a bundle and show what it holds."""
    from inde.server.cli.inspect import inspect_bundle

    inspect_bundle(settings)


def main() -> None:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    logging.getLogger("inde").setLevel(logging.INFO)
    try:
        app()
    except (IndeError, OSError) as error:
        sys.exit(f"Error: {error}")
