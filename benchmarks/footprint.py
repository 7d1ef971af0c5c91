"""Time to ready, and peak resident memory, of `inde serve` with its defaults on a Linux CPU."""

import argparse
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait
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


def load(server: Server, model: str) -> float:
    """Sends 64 long chats at once, and returns the largest share of the KV cache that they took."""
    # Of varied lengths, since each new shape can cost memory too.
    texts = [f"Continue this story at length. {TEXT * (20 + i % 9)}" for i in range(64)]
    bodies = [{"model": model, "messages": user(text), "max_tokens": 64, "temperature": 0} for text in texts]
    used = 0.0
    with ThreadPoolExecutor(1) as pool:
        sending = pool.submit(send_all, server.url, bodies, len(bodies))
        while not wait([sending], timeout=0.25).done:
            used = max(used, gauge(server, "inde_kv_cache_usage_perc"))
        sending.result()
    return used


def measure(model: str, torch_bytes: int) -> None:
    device = choose_device("cpu")
    loaded = load_model(locate(ModelSettings(model=model)).checkpoint, device, choose_dtype("auto", device))
    weights = sum(weight.nbytes for weight in loaded.module.parameters())
    del loaded
    with inde_server(model, "--device", "cpu") as server:
        ready = peak_of(server) - torch_bytes
        cache = gauge(server, "inde_kv_cache_bytes")
        used = load(server, model) * cache
        busy = peak_of(server) - torch_bytes
    full = busy - used + cache
    cells = " | ".join(f"{size / MIB:.0f}" for size in (weights, cache, ready, busy, used, full))
    name = model.rpartition("/")[2]
    print(
        f"| {name} | {server.seconds_to_ready:.1f} s | {cells} | {full / (weights + cache):.2f} |", flush=True
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    models = parser.parse_args().models
    script = "import torch; print(open('/proc/self/status').read())"
    torch_bytes = peak(subprocess.check_output([sys.executable, "-c", script], text=True))
    print(f"MiB; peaks are over the {torch_bytes / MIB:.0f} that importing torch takes\n")
    print(
        "| Model | Ready | Weights | KV cache | Peak at ready | Peak under load | KV in use "
        "| With a full cache (calculated) | That, over weights + KV cache |"
    )
    print("|---" * 9 + "|")
    for model in models:
        measure(model, torch_bytes)


if __name__ == "__main__":
    main()
