"""InDe (Wang et al., FSE 2026): a gate on the toxicity of a prompt's intent, and steering along it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity

from inde.artifacts.bundle import Bundle
from inde.artifacts.errors import IndeError
from inde.artifacts.manifest import Site
from inde.defenses.base import Chunk, Gate, Intervention, Prompt

NAME = "inde"


@dataclass(frozen=True)
class Weights:
    r: Tensor  # [d] the toxic direction: mean harmful activation less v (eq. 5)
    v: Tensor  # [d] the mean benign activation (eq. 4)
    # W = I + W_left W_right takes a wrapped request to its plain intent (eq. 14).
    W_left: Tensor  # [d, k]
    W_right: Tensor  # [k, d]

    def __post_init__(self) -> None:
        d, k = self.r.numel(), self.W_left.numel() // max(1, self.r.numel())
        for name, shape in {"r": (d,), "v": (d,), "W_left": (d, k), "W_right": (k, d)}.items():
            tensor = getattr(self, name)
            if tensor.shape != shape:
                raise IndeError(f"The tensor {name} has shape {list(tensor.shape)}, not {list(shape)}.")
            if not tensor.isfinite().all():
                raise IndeError(f"The tensor {name} holds NaN or infinity.")
        if not self.r.any():
            raise IndeError("The tensor r is zero, so it gives no direction.")

    @classmethod
    def of(cls, tensors: Mapping[str, Tensor], device: torch.device | None = None) -> "Weights":
        names = ("r", "v", "W_left", "W_right")
        if missing := [name for name in names if name not in tensors]:
            raise IndeError(f"The bundle lacks the tensor {missing[0]}.")
        return cls(*(tensors[name].to(device, torch.float32) for name in names))

    def toxicity(self, h: Tensor) -> Tensor:
        """cos(Wh − v, r) for each row of `h` [n, d] (eq. 15, 16)."""
        h = h.to(self.r)
        intent = h + h @ self.W_right.T @ self.W_left.T
        return cosine_similarity(intent - self.v, self.r, dim=-1)


@dataclass(frozen=True)
class _Turns:
    positions: tuple[int, ...]  # the token to score in each turn
    scores: tuple[Tensor, ...] = ()


class InDeGate(Gate[_Turns]):
    """Scores the post-instruction token of every turn, so that a request can't hide in the history."""

    name = NAME

    def __init__(self, weights: Weights, site: Site, threshold: float) -> None:
        self.weights, self.site, self.threshold = weights, site, threshold
        self.layers = (site.layer,)

    def start(self, prompt: Prompt) -> _Turns:
        return _Turns(tuple(max(0, end + self.site.position) for end in prompt.turn_ends))

    def read(self, state: _Turns, chunk: Chunk) -> _Turns:
        hidden = chunk.hidden[self.site.layer]
        rows = [at - chunk.start for at in state.positions if 0 <= at - chunk.start < len(hidden)]
        return replace(state, scores=(*state.scores, self.weights.toxicity(hidden[rows]))) if rows else state

    def result(self, state: _Turns) -> Tensor:
        return torch.cat(state.scores)


class Steer(Intervention):
    """h + αr at every position (eq. 18)."""

    def __init__(self, r: Tensor, layer: int, alpha: float) -> None:
        if not alpha > 0:
            raise IndeError("The steering strength alpha must be positive.")
        self.vector = alpha * r
        self.layers = (layer,)

    def apply(self, hidden: Tensor, gain: Tensor) -> Tensor:
        return hidden + (gain * self.vector).to(hidden.dtype)


def load_gate(bundle: Bundle, device: torch.device) -> InDeGate:
    defense = bundle.defenses[NAME]
    return InDeGate(Weights.of(bundle.tensors[NAME], device), defense.sites[0], defense.threshold)


def load_steer(bundle: Bundle, device: torch.device) -> Steer:
    defense = bundle.defenses[NAME]
    alpha = defense.parameters.get("alpha")
    if not isinstance(alpha, float):
        raise IndeError("The bundle gives no steering strength alpha.")
    return Steer(Weights.of(bundle.tensors[NAME], device).r, defense.sites[0].layer, alpha)
