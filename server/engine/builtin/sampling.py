"""Choosing a token. Each request draws from its own generator, so batch-mates never change its reply."""

from random import Random

import torch
from torch import Tensor

from inde.server.engine.base import Sampling

GREEDY_BELOW = 1e-3


def is_greedy(sampling: Sampling) -> bool:
    return sampling.temperature < GREEDY_BELOW or sampling.top_p == 0


def sample(logits: Tensor, sampling: Sampling, generator: Random) -> int:
    """Nucleus sampling from `logits` [vocabulary], by rejection, which needs no sort.

    A token is in the nucleus when the likelier ones hold less than `top_p`. A draw outside it rules out
    every token that is no likelier, so the candidates' mass halves on average with each round.
    """
    probabilities = (logits.float() / sampling.temperature).softmax(dim=-1)
    while True:
        cumulative = probabilities.cumsum(dim=-1, dtype=torch.float64)
        # In (0, total], so the first entry to reach it has a probability above zero.
        token = int(torch.searchsorted(cumulative, cumulative[-1] * (1 - generator.random())))
        if sampling.top_p == 1:
            return token
        probabilities = probabilities * (probabilities > probabilities[token])
        if float(probabilities.sum()) < sampling.top_p:
            return token
