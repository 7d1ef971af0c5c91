"""Starting a server on loopback, and ending it."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx

MODELS = [f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M")]
SCRIPTS = Path(sys.executable).parent
_QUIET = {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_UPDATE_CHECK": "1", "DO_NOT_TRACK": "1"}
_START_SECONDS = 600


@dataclass(frozen=True)
class Server:
    url: str
    metrics_url: str | None
    pid: int
    seconds_to_ready: float
    log_file: Path

    def log(self) -> str:
        return self.log_file.read_text()


def inde_server(model: str, *options: str, scripts: Path = SCRIPTS) -> AbstractContextManager[Server]:
    port, metrics_port = _free_ports()
    command = [scripts / "inde", "serve", model, "--metrics-port", str(metrics_port), *options]
    return _started(command, port, f"http://127.0.0.1:{metrics_port}/metrics")


def transformers_server(model: str, *options: str) -> AbstractContextManager[Server]:
    command = [SCRIPTS / "transformers", "serve", model, "--continuous-batching", *options]
    return _started(command, _free_ports()[0], None)


def _free_ports() -> tuple[int, int]:
    with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as other:
        return one.getsockname()[1], other.getsockname()[1]


def _healthy(client: httpx.Client) -> bool:
    try:
        return client.get("/health").is_success
    except httpx.TransportError:
        return False


@contextmanager
def _started(command: Sequence[str | Path], port: int, metrics_url: str | None) -> Iterator[Server]:
    url, began = f"http://127.0.0.1:{port}", time.monotonic()
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(
            [*command, "--host", "127.0.0.1", "--port", str(port)],
            stdout=log,
            stderr=log,
            env=os.environ | _QUIET,
        ) as process,
    ):
        try:
            with httpx.Client(base_url=url) as client:
                while not _healthy(client):
                    if process.poll() is not None or time.monotonic() - began > _START_SECONDS:
                        raise RuntimeError(f"{command[0]} didn't start:\n{Path(log.name).read_text()}")
                    time.sleep(0.05)
            yield Server(url, metrics_url, process.pid, time.monotonic() - began, Path(log.name))
        finally:
            process.terminate()
            try:
                process.wait(30)
            except subprocess.TimeoutExpired:
                process.kill()
