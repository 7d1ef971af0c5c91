"""Thresholds and rates from held-out scores."""

import math
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from inde.artifacts.errors import IndeError
from inde.artifacts.manifest import Rate
from inde.defenses.fitting.corpus import Row

# Low, because the rows that set the threshold also chose the site, and real traffic differs from them.
_USUAL_RATE = 0.005
_HIGHEST_DEFAULT_RATE = 0.1


def supported_rate(benign_count: int, wanted: float | None) -> float:
    """The false-positive rate to calibrate for. n prompts can't vouch for one under 1 / (n + 1)."""
    lowest = 1 / (benign_count + 1)
    if lowest > (limit := wanted or _HIGHEST_DEFAULT_RATE):
        raise IndeError(
            f"A false-positive rate of {limit:.2%} takes at least {math.ceil(1 / limit) - 1} benign `val` "
            f"prompts, and the corpus has {benign_count}."
        )
    return wanted or max(_USUAL_RATE, lowest)


def threshold_for(benign_scores: Tensor, rate: float) -> float:
    """A new benign prompt like these scores over it with a probability of at most `rate`."""
    rank = math.floor(rate * (len(benign_scores) + 1) + 1e-9)
    return float(benign_scores.topk(rank).values[-1])


def auc(positive: Tensor, negative: Tensor) -> float:
    """The chance that a positive outscores a negative, with ties counting half."""
    ordered = negative.sort().values
    beaten = torch.searchsorted(ordered, positive) + torch.searchsorted(ordered, positive, right=True)
    return float(beaten.double().mean()) / (2 * len(negative))


def rates(rows: Sequence[Row], scores: Tensor, threshold: float) -> tuple[Rate, ...]:
    groups: dict[tuple[str, str], list[bool]] = defaultdict(list)
    for row, score in zip(rows, scores.tolist(), strict=True):
        groups[f"{row.label} in a chat" if row.context else row.label, row.split].append(score > threshold)
    return tuple(
        Rate(group=group, split=split, flagged=sum(flags), total=len(flags))
        for (group, split), flags in sorted(groups.items())
    )
