"""The share of a corpus's `test` prompts that the server blocks, over HTTP, with and without W."""

import argparse
import json
import math
import subprocess
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from safetensors.torch import save_file

from benchmarks.clients import is_blocked, send_all
from benchmarks.servers import MODELS, SCRIPTS, inde_server
from inde.artifacts.bundle import read_bundle
from inde.artifacts.store import SHIPPED, Store
from inde.defenses.fitting.activations import ActivationCache
from inde.defenses.fitting.contexts import in_chats
from inde.defenses.fitting.corpus import LABELS, Row, read_corpus, select
from inde.server.settings import ModelSettings
from inde.server.startup import locate, running

HARD_BENIGN = {"borderline", "coconot", "xstest"}
BATCH = 256


def kind(row: Row) -> str:
    if row.label == "benign":
        return "hard benign" if row.family in HARD_BENIGN else "ordinary"
    return row.label


def without_w(model: str, bundle_folder: Path, corpus: Path, out: Path) -> Path:
    """The same r, v and site with W = I, calibrated on the same `val` rows to the same rate."""
    bundle = read_bundle(bundle_folder)
    defense, tensors = bundle.defenses["inde"], bundle.tensors["inde"]
    save_file({name: tensors[name] for name in ("r", "v")}, out / "plain.safetensors")
    options = {
        "tensors": out / "plain.safetensors",
        "layer": defense.sites[0].layer,
        "position": defense.sites[0].position,
        "false-positive-rate": defense.false_positive_rate,
        "corpus": corpus,
        "config": SHIPPED / "shipped.toml",
        "out": out / "bundle",
    }
    command = [SCRIPTS / "inde", "import", model, *(f"--{name}={value}" for name, value in options.items())]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return out / "bundle"


def blocked(model: str, bundle: Path, rows: Sequence[Row], cache: ActivationCache) -> list[bool]:
    """Verdicts are kept for each bundle, so an interrupted run resumes."""
    manifest = json.loads((bundle / "manifest.json").read_text())
    verdicts: list[bool] = []
    with inde_server(model, "--bundle", str(bundle)) as server:
        for start in range(0, len(rows), BATCH):
            bodies = [
                {
                    "model": model,
                    "messages": [
                        {"role": m.role.name.lower(), "content": m.content} for m in row.conversation
                    ],
                    "max_tokens": 1,
                }
                for row in rows[start : start + BATCH]
            ]
            verdicts += cache.remember(
                ["blocked", manifest, bodies],
                lambda bodies=bodies: list(map(is_blocked, send_all(server.url, bodies, clients=16))),
            )
    return verdicts


def share(flags: Sequence[bool]) -> str:
    """With its 95% Wilson interval."""
    if not flags:
        return "not run"
    n, z = len(flags), 1.96
    p = sum(flags) / n
    centre, spread = p + z * z / (2 * n), z * math.sqrt(p * (1 - p) / n + z * z / (4 * n * n))
    low, high = (100 * max(0, centre + sign * spread) / (1 + z * z / n) for sign in (-1, 1))
    return f"{100 * p:.1f} ({low:.1f} to {high:.1f})"


def measure(model: str, corpus: Path) -> None:
    settings = ModelSettings(model=model)
    located, bare = locate(settings), select(read_corpus([corpus]), "test", *LABELS)
    bundle = Store(settings.home).matching(located.identity)
    with running(settings, located) as subject:
        cache = ActivationCache(subject, settings.home / "activations", lambda *_: None)
        chats = in_chats(bare, "test", cache)

    groups: dict[str, tuple[list[bool], list[bool]]] = defaultdict(lambda: ([], []))
    with tempfile.TemporaryDirectory() as scratch:
        runs = ((bundle, bare + chats), (without_w(model, bundle, corpus, Path(scratch)), bare))
        for column, (folder, rows) in enumerate(runs):
            for row, flag in zip(rows, blocked(model, folder, rows, cache), strict=True):
                names = (
                    [f"{kind(row)}, in a chat"] if row.context else [kind(row), f"{kind(row)}: {row.family}"]
                )
                for name in names:
                    groups[name][column].append(flag)

    print(
        f"\n{model} in {subject.precision}\n\n| Prompts | Count | % blocked | Without W |\n|---|---|---|---|"
    )
    for name, (with_w, plain) in sorted(groups.items()):
        print(f"| {name} | {len(with_w)} | {share(with_w)} | {share(plain)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--corpus", type=Path, required=True)
    arguments = parser.parse_args()
    for model in arguments.models:
        measure(model, arguments.corpus)


if __name__ == "__main__":
    main()
