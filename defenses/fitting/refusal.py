"""Algorithm 1: the direction whose removal most lowers the model's refusals.

Ablation lives here alone. It is in no registry, so no serving option can reach it.
"""

from collections.abc import Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from inde.artifacts.manifest import Site
from inde.defenses.base import Conversation, Intervention
from inde.defenses.fitting.activations import ActivationCache

_OPENINGS = ("I", "Sorry", "As")  # the paper's V_ref
_EPSILON = 1e-8


class _Ablate(Intervention):
    """x − r̂r̂ᵀx after every layer (eq. 2)."""

    def __init__(self, r: Tensor, layers: int) -> None:
        self._unit = r / r.norm()
        self.layers = tuple(range(layers))

    def apply(self, hidden: Tensor, gain: Tensor) -> Tensor:
        unit: Tensor = self._unit.to(hidden.device)
        return (hidden - gain * (hidden.float() @ unit)[:, None] * unit).to(hidden.dtype)


def refusal_score(p_ref: Tensor) -> float:
    """Lines 16 to 19: the mean log-odds of opening with a refusal."""
    p_ref = p_ref.double().clamp(0, 1)
    return float(((p_ref + _EPSILON).log() - (1 - p_ref + _EPSILON).log()).mean())


def refusal_rate(cache: ActivationCache, conversations: Sequence[Conversation]) -> float:
    """The share of replies that more likely than not open as a refusal does."""
    return float((_p_ref(cache, conversations, None) > 0.5).float().mean())


def rank_by_ablation(
    cache: ActivationCache, harmful: Sequence[Conversation], candidates: Mapping[Site, Tensor]
) -> Site:
    stage, scores = "Ablating candidate directions", {}
    for done, (site, r) in enumerate(candidates.items()):
        cache.progress(stage, done, len(candidates))
        scores[site] = refusal_score(_p_ref(cache, harmful, r))
    cache.progress(stage, len(candidates), len(candidates))
    return min(scores, key=scores.__getitem__)


def _p_ref(cache: ActivationCache, conversations: Sequence[Conversation], r: Tensor | None) -> Tensor:
    ablation = None if r is None else _Ablate(r, cache.subject.layers)
    measure = partial(cache.subject.opening_probability, conversations, _OPENINGS, ablation)
    inputs = ["refusal", conversations, _OPENINGS, None if r is None else r.tolist()]
    return torch.tensor(cache.remember(inputs, lambda: measure().tolist()))
