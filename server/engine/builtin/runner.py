"""One step: a forward pass over packed tokens, then each request's reading and next token."""

import math
from itertools import accumulate

import torch
from torch import Tensor

from inde.defenses.base import Intervention
from inde.server.engine.builtin.attention import PackedBatch
from inde.server.engine.builtin.hooks import tapped
from inde.server.engine.builtin.kv_cache import KVCache
from inde.server.engine.builtin.model import Model
from inde.server.engine.builtin.request import Request
from inde.server.engine.builtin.sampling import is_greedy, sample
from inde.server.engine.builtin.scheduler import Work


def run_step(model: Model, cache: KVCache, work: Work) -> None:
    row_ends = list(accumulate(len(segment) for _, segment in work))
    last_rows = {
        request: end - 1
        for (request, segment), end in zip(work, row_ends, strict=True)
        if segment.end == len(request.tokens) and request.max_tokens
    }
    tokens = [token for request, segment in work for token in request.tokens[segment.start : segment.end]]
    reads = {layer for request, _ in work for layer in request.layers_to_read}
    stop_early = not any(request.max_tokens for request, _ in work)

    cache.clean()
    batch = PackedBatch([segment for _, segment in work], cache)
    logits = None
    with tapped(model.layers, reads, _gains(work, cache.device), stop_early) as hidden:
        logits = model.logits(tokens, batch.positions, batch, list(last_rows.values()))

    for (request, segment), end in zip(work, row_ends, strict=True):
        own = {layer: hidden[layer][end - len(segment) : end] for layer in request.layers_to_read}
        request.advance(segment.end, own)
    if logits is not None and last_rows:
        _choose_tokens(list(last_rows), logits)


def _gains(work: Work, device: torch.device) -> dict[Intervention, Tensor]:
    """For each intervention in the batch, its gain [tokens, 1]: zero on other requests' tokens."""
    gains = {}
    for intervention in {request.job.intervention for request, _ in work}:
        if intervention:
            gain: list[float] = []
            for request, segment in work:
                if request.job.intervention is intervention:
                    gain += intervention.gains(range(segment.start, segment.end), request.prompt_length)
                else:
                    gain += [0.0] * len(segment)
            gains[intervention] = torch.tensor(gain, device=device)[:, None]
    return gains


def _choose_tokens(requests: list[Request], logits: Tensor) -> None:
    peaks, likeliest = (values.tolist() for values in logits.max(dim=-1))
    for index, request in enumerate(requests):
        if not request.needs_token:
            continue
        if not math.isfinite(peaks[index]):
            request.fail("The model's output is not finite.")
            continue
        sampling = request.job.sampling
        token = (
            likeliest[index] if is_greedy(sampling) else sample(logits[index], sampling, request.generator)
        )
        logprobs = []
        if sampling.logprob_ids:
            logprobs = logits[index].float().log_softmax(dim=-1)[list(sampling.logprob_ids)].tolist()
        request.append(token, tuple(logprobs))
