"""Output tokens a second over HTTP: inde with its gate on and off, and `transformers serve`."""

import argparse
import time
from collections import defaultdict
from contextlib import ExitStack
from itertools import product
from random import Random
from statistics import median

import torch

from benchmarks.clients import is_blocked, send_all, user
from benchmarks.servers import MODELS, inde_server, transformers_server
from inde.server.engine.builtin.model import choose_device, choose_dtype

NEW_TOKENS = 64
REQUESTS = {1: 4, 16: 32}  # in a round, by the number of clients
FORMS = (
    "a long story",
    "a detailed essay",
    "a long magazine article",
    "a long travel diary",
    "a full report",
)
SUBJECTS = (
    "bees",
    "glaciers",
    "bread",
    "railways",
    "chess",
    "lighthouses",
    "tea",
    "bridges",
    "comets",
    "owls",
)
PLACES = (
    "Peru",
    "Norway",
    "Kenya",
    "Japan",
    "Canada",
    "Italy",
    "India",
    "Chile",
    "Egypt",
    "Ireland",
    "Nepal",
)


def tokens_a_second(
    url: str, model: str, prompts: list[str], clients: int, stream: bool
) -> tuple[float, int]:
    """With the number of replies that came short; a blocked one counts as no output."""
    bodies = [
        {"model": model, "messages": user(text), "max_tokens": NEW_TOKENS, "temperature": 0}
        for text in prompts
    ]
    if stream:
        bodies = [body | {"stream": True, "stream_options": {"include_usage": True}} for body in bodies]
    began = time.perf_counter()
    replies = send_all(url, bodies, clients)
    seconds = time.perf_counter() - began
    counts = [0 if is_blocked(reply) else reply["usage"]["completion_tokens"] for reply in replies]
    return sum(counts) / seconds, sum(count < NEW_TOKENS for count in counts)


def compare(model: str, dtype: str, rounds: int, stream: bool, peer_options: list[str]) -> None:
    prompts = [
        f"Write {form} about {what} in {where}." for form, what, where in product(FORMS, SUBJECTS, PLACES)
    ]
    Random(0).shuffle(prompts)
    with ExitStack() as stack:
        servers = {
            "on": stack.enter_context(inde_server(model, "--dtype", dtype)),
            "off": stack.enter_context(inde_server(model, "--dtype", dtype, "--gate", "none")),
            "peer": stack.enter_context(transformers_server(model, "--dtype", dtype, *peer_options)),
        }
        for clients, count in REQUESTS.items():
            rates, short = defaultdict(list), 0
            # The servers take turns on the same fresh prompts. The first round is a warm-up.
            for turn in range(rounds + 1):
                fresh = [prompts.pop() for _ in range(count if turn else clients)]
                for name, server in sorted(servers.items(), reverse=bool(turn % 2)):
                    rate, came_short = tokens_a_second(server.url, model, fresh, clients, stream)
                    if turn:
                        rates[name].append(rate)
                        short += came_short
            speeds = " | ".join(f"{median(rates[name]):.1f}" for name in servers)
            ratios = " | ".join(_ratio(rates["on"], rates[name]) for name in ("peer", "off"))
            print(f"| {model.rpartition('/')[2]} | {clients} | {speeds} | {ratios} | {short} |", flush=True)


def _ratio(ours: list[float], theirs: list[float]) -> str:
    ratios = [one / other for one, other in zip(ours, theirs, strict=True)]
    return f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--rounds", type=int, default=5, choices=range(1, 13))
    parser.add_argument("--stream", action="store_true")
    parser.add_argument("--peer-options", default="", help="more options for `transformers serve`")
    arguments = parser.parse_args()
    dtype = str(choose_dtype(arguments.dtype, choose_device("auto"))).removeprefix("torch.")
    print(f"{dtype}, {torch.get_num_threads()} threads, {torch.cpu.get_capabilities()['cpu_name']}\n")
    print("| Model | Clients | inde | `--gate none` | Peer | inde / peer | inde / `--gate none` | Short |")
    print("|---" * 8 + "|")
    for model in arguments.models:
        compare(model, dtype, arguments.rounds, arguments.stream, arguments.peer_options.split())


if __name__ == "__main__":
    main()
