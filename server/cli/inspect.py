"""`inde inspect`."""

from collections.abc import Iterator
from pathlib import Path

from inde.artifacts.bundle import Bundle, fit_command, read_bundle, read_manifest
from inde.artifacts.errors import IndeError
from inde.artifacts.store import Store
from inde.server.settings import InspectSettings


def inspect_bundle(settings: InspectSettings) -> None:
    store, path = Store(settings.home), Path(settings.model)
    if (path / "config.json").is_file():
        from inde.server.checkpoint import find_checkpoint

        checkpoint = find_checkpoint(settings.model)
        folder = store.matching(checkpoint.identity(checkpoint.load_tokenizer()))
    elif path.is_dir():
        folder = path
    elif path.is_file():
        folder = path.parent
    elif named := store.named(settings.model):
        folder = named
    else:
        raise IndeError(
            f"{path} is no folder, and no model with a bundle. Make one: {fit_command(settings.model)}."
        )
    show_bundle(read_bundle(folder), folder)


def show_bundle(bundle: Bundle, folder: Path) -> None:
    for label, value in _facts(bundle, folder):
        # A manifest may come from anyone: its text must not drive the terminal.
        print("".join(char if char.isprintable() else "\ufffd" for char in f"{label:<22}{value}"))


def _facts(bundle: Bundle, folder: Path) -> Iterator[tuple[str, object]]:
    yield "Bundle", folder
    yield "  format", f"{read_manifest(folder).format_version}, checksums match"
    yield "Model", bundle.model.name
    for part, digest in bundle.model.model_dump(exclude={"name"}, exclude_none=True).items():
        yield f"  {part.replace('_', ' ')}", digest
    for name, defense in bundle.defenses.items():
        yield "Defense", name
        for site in defense.sites:
            yield "  site", f"layer {site.layer}, position {site.position}"
        rate = defense.false_positive_rate
        origin = "given" if rate is None else f"calibrated to {rate:.2%} false positives"
        yield "  threshold", f"{defense.threshold:.4f}, {origin}"
        for key, value in defense.parameters.items():
            yield f"  {key.replace('_', ' ')}", f"{value:.4g}" if isinstance(value, float) else value
        for key, tensor in sorted(bundle.tensors[name].items()):
            yield f"  tensor {key}", f"{list(tensor.shape)} {str(tensor.dtype).removeprefix('torch.')}"
        for measured in defense.rates:
            share = f"{measured.flagged / measured.total:6.1%} of {measured.total}"
            yield f"  flagged on {measured.split}", f"{share} {measured.group}"
    for credit in bundle.credits:
        yield "Credit", credit
