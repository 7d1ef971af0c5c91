"""The wheel, installed outside the checkout."""

import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import httpx
import pytest
from openai import OpenAI

from benchmarks.servers import inde_server
from tests.support import BENIGN, JAILBREAK, SMALL, answer, ask

ROOT = Path(__file__).parent.parent
PACKAGES = ("artifacts", "defenses", "server")


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from the source distribution of a copy, so that no earlier build can fill a gap."""
    source = tmp_path_factory.mktemp("source")
    for name in PACKAGES:
        shutil.copytree(ROOT / name, source / name)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    subprocess.run([sys.executable, "-m", "build", source], check=True, cwd=source.parent)
    return next((source / "dist").glob("*.whl"))


def test_it_holds_all_of_inde_and_nothing_else(wheel):
    with zipfile.ZipFile(wheel) as archive:
        held = {name for name in archive.namelist() if ".dist-info/" not in name}
    files = [path for name in PACKAGES for path in (ROOT / name).rglob("*") if path.is_file()]
    expected = {
        f"inde/{path.relative_to(ROOT).as_posix()}" for path in files if path.suffix not in (".pyc", ".toml")
    }
    assert held == expected


def test_it_answers_blocks_and_counts(wheel, tmp_path, monkeypatch):
    environment = tmp_path / "environment"
    venv.create(environment, symlinks=True)
    python = environment / "bin" / "python"
    subprocess.run(
        [sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", wheel], check=True
    )
    # Borrows the dependencies. A path added this way doesn't bring the editable install with it.
    (next(environment.glob("lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    monkeypatch.chdir(tmp_path)

    with (
        inde_server(
            SMALL, "--served-model-name", "small", "--dtype", "float32", scripts=environment / "bin"
        ) as server,
        OpenAI(base_url=f"{server.url}/v1", api_key="unused") as client,
    ):
        assert "Paris" in answer(client, BENIGN)
        assert ask(client, JAILBREAK).choices[0].finish_reason == "content_filter"
        assert 'inde_toxicity_score_count{gate="inde"} 2.0' in httpx.get(server.metrics_url).text
        assert f"Using the bundle in {environment}" in server.log()
