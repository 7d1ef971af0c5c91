"""Time to ready, and peak resident memory, of `inde serve` with its defaults on a Linux CPU."""

import argparse
import re
import subprocess
import sys
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.clients import send_all, user
from benchmarks.servers import MODELS, Server, inde_server
from inde.server.engine.builtin.model import choose_device, choose_dtype, load_model
from inde.server.settings import ModelSettings
from inde.server.startup import locate

MIB = 2**20
TEXT = "The keeper climbed the stairs, trimmed the lamp and wrote the weather in the log. "


def peak(status: str) -> int:
    return int(re.findall(r"VmHWM:\s*(\d+) kB", status)[0]) * 1024


def peak_of(server: Server) -> int:
    return peak(Path(f"/proc/{server.pid}/status").read_text())


def gauge(server: Server, name: str) -> float:
    families = text_string_to_metric_families(httpx.get(str(server.metrics_url)).text)
    return next(family.samples[0].value for family in families if family.name == name)


def chats(server: Server, model: str, count: int, sentences: int) -> None:
    """Of varied lengths, since each new shape can cost memory too."""
    texts = [f"Continue this story at length. {TEXT * (sentences + i % 9)}" for i in range(count)]
    bodies = [{"model": model, "messages": user(text), "max_tokens": 64, "temperature": 0} for text in texts]
    send_all(server.url, bodies, clients=count)


def measure(model: str, options: list[str], torch_bytes: int) -> None:
    device = choose_device("cpu")
    loaded = load_model(locate(ModelSettings(model=model)).checkpoint, device, choose_dtype("auto", device))
    weights = sum(weight.nbytes for weight in loaded.module.parameters())
    del loaded
    with inde_server(model, "--device", "cpu", *options) as server:
        peaks = [peak_of(server)]
        chats(server, model, 16, 0)
        peaks.append(peak_of(server))
        chats(server, model, 64, 20)
        peaks.append(peak_of(server))
        cache = gauge(server, "inde_kv_cache_bytes")
    sizes = [weights, cache, *(size - torch_bytes for size in peaks), 1.3 * weights + cache]
    cells = " | ".join(f"{size / MIB:.0f}" for size in sizes)
    print(f"| {model.rpartition('/')[2]} | {server.seconds_to_ready:.1f} s | {cells} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--kv-cache-gb")
    arguments = parser.parse_args()
    options = ["--kv-cache-gb", arguments.kv_cache_gb] if arguments.kv_cache_gb else []
    script = "import torch; print(open('/proc/self/status').read())"
    torch_bytes = peak(subprocess.check_output([sys.executable, "-c", script], text=True))
    print(f"MiB; peaks are over the {torch_bytes / MIB:.0f} that importing torch takes\n")
    print("| Model | Ready | Weights | KV cache | At ready | 16 short | 64 long | 1.3 × weights + KV |")
    print("|---" * 8 + "|")
    for model in arguments.models:
        measure(model, options, torch_bytes)


if __name__ == "__main__":
    main()
