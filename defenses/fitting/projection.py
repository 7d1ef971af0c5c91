"""InDe's closed forms. Activations are rows here, where the paper has columns."""

from collections.abc import Mapping

import torch
from torch import Tensor

from inde.artifacts.errors import IndeError
from inde.defenses.inde import Weights


def direction(harmful: Tensor, benign: Tensor) -> tuple[Tensor, Tensor]:
    """r and v (eq. 3 to 5)."""
    v = benign.mean(dim=0)
    return harmful.mean(dim=0) - v, v


def benign_null_space(benign: Tensor) -> Tensor:
    """U₀ [d, k], so that P = U₀U₀ᵀ (eq. 12).

    With more prompts than dimensions nothing is exactly null, so it takes at least the weaker half.
    """
    H_b = benign.double()
    energies, U = torch.linalg.eigh(H_b.T @ H_b)  # ascending
    d = len(energies)
    null = int((energies <= energies[-1] * d * torch.finfo(torch.float64).eps).sum())
    basis: Tensor = U[:, : max(null, d // 2)]
    return basis


def intent_map(wrapped: Tensor, plain: Tensor, U_0: Tensor, ridge: float) -> tuple[Tensor, Tensor]:
    """The factors of W − I (eq. 14), with λ = `ridge`.

    The matrix that the paper inverts is singular outside P's range, so this solves in the basis U₀.
    """
    H_j, H_r = wrapped.double(), plain.double()
    Z = H_j @ U_0
    gram = Z.T @ Z + ridge * torch.eye(U_0.shape[1], dtype=torch.float64)
    return torch.linalg.solve(gram, Z.T @ (H_r - H_j)).T, U_0.T


def _low_rank_factors(W: Tensor) -> tuple[Tensor, Tensor]:
    """The factors of W − I for a whole W [d, d], without the directions that are only rounding."""
    U, S, V_t = torch.linalg.svd(W.double() - torch.eye(len(W)))
    rank = int((max(float(S[0]), 1) * 1e-6 < S).sum())
    return U[:, :rank] * S[:rank], V_t[:rank]


def weights_from(tensors: Mapping[str, Tensor]) -> Weights:
    """From r and v, with W whole, as factors, or left out for the identity."""
    allowed = ({"r", "v"}, {"r", "v", "W"}, {"r", "v", "W_left", "W_right"})
    if set(tensors) not in allowed:
        raise IndeError(f"The tensors must be r and v, with W, or W_left and W_right; not {sorted(tensors)}.")
    d = tensors["r"].numel()
    left, right = torch.zeros(d, 0), torch.zeros(0, d)
    if (W := tensors.get("W")) is not None:
        if W.shape != (d, d) or not W.isfinite().all():
            raise IndeError(
                f"The tensor W must be finite and of shape {[d, d]}; its shape is {list(W.shape)}."
            )
        left, right = _low_rank_factors(W)
    return Weights.of({"W_left": left, "W_right": right, **tensors})
