"""InDe's closed forms. Activations are rows here, where the paper has columns."""

import torch
from torch import Tensor


def direction(harmful: Tensor, benign: Tensor) -> tuple[Tensor, Tensor]:
    """r and v (eq. 3 to 5)."""
    v = benign.mean(dim=0)
    return harmful.mean(dim=0) - v, v


def benign_null_space(benign: Tensor) -> Tensor:
    """U₀ [d, k], so that P = U₀U₀ᵀ (eq. 12).

    With more prompts than dimensions nothing is exactly null, so it is at least the weaker half of the spectrum.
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


def low_rank_factors(W: Tensor) -> tuple[Tensor, Tensor]:
    """The factors of W − I for a whole W [d, d], without the directions that are only rounding."""
    U, S, V_t = torch.linalg.svd(W.double() - torch.eye(len(W)))
    rank = int((S > max(float(S[0]), 1) * 1e-6).sum())
    return U[:, :rank] * S[:rank], V_t[:rank]
