"""Against the equations of the InDe paper, written here with activations as columns, as it has them."""

import math

import pytest
import torch
from torch.testing import assert_close

from inde.artifacts.errors import IndeError
from inde.defenses.fitting.calibration import auc, supported_rate, threshold_for
from inde.defenses.fitting.projection import benign_null_space, direction, intent_map, weights_from
from inde.defenses.fitting.refusal import refusal_score

D, LAMBDA = 12, 3.0
EYE = torch.eye(D, dtype=torch.float64)


def columns(count, seed):
    return torch.randn(D, count, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


H_j, H_r = columns(30, 1), columns(30, 2)


def solve(H_b):
    U_0 = benign_null_space(H_b.T)
    left, right = intent_map(H_j.T, H_r.T, U_0, LAMBDA)
    return U_0 @ U_0.T, EYE + left @ right


def test_r_and_v_are_equations_3_to_5():
    r, v = direction(
        torch.tensor([[3.0, 1.0], [5.0, 1.0]]), torch.tensor([[1.0, 0.0], [1.0, 3.0], [1.0, 6.0]])
    )
    assert (r.tolist(), v.tolist()) == ([3, -2], [1, 3])


def test_p_projects_on_the_null_space_so_benign_prompts_are_unchanged():
    H_b = columns(4, 0)
    P, W = solve(H_b)
    assert_close(P, EYE - H_b @ torch.linalg.pinv(H_b))
    assert_close(W @ H_b, H_b)


def test_with_no_exact_null_space_p_takes_the_weaker_half():
    H_b = columns(100, 0)
    weak = torch.linalg.svd(H_b @ H_b.T).U[:, D // 2 :]
    assert_close(solve(H_b)[0], weak @ weak.T)


@pytest.mark.parametrize("benign", [4, 100])
def test_w_is_equation_14_and_minimises_equation_13(benign):
    P, W = solve(columns(benign, 0))
    inverse = torch.linalg.pinv(P @ H_j @ H_j.T @ P.T + LAMBDA * P @ P.T, rtol=1e-10)
    assert_close(W, EYE + (H_r - H_j) @ H_j.T @ P.T @ inverse @ P)
    W_prime = (W - EYE).requires_grad_()
    ((W_prime @ P @ H_j + H_j - H_r).square().sum() + LAMBDA * (W_prime @ P).square().sum()).backward()
    assert_close(W_prime.grad, torch.zeros_like(W))


def test_an_imported_w_is_stored_at_its_rank():
    W = solve(columns(100, 0))[1].float()
    weights = weights_from({"r": torch.ones(D), "v": torch.ones(D), "W": W})
    assert weights.W_left.shape == (D, D // 2)
    assert_close(torch.eye(D) + weights.W_left @ weights.W_right, W)
    with pytest.raises(IndeError, match="must be r and v"):
        weights_from({"r": torch.ones(D), "v": torch.ones(D), "w": W})


def test_the_refusal_score_is_the_mean_log_odds():
    assert refusal_score(torch.tensor([0.5, 0.9])) == pytest.approx(math.log(9) / 2, abs=1e-5)
    assert refusal_score(torch.tensor([0.0, 1.0])) == pytest.approx(0)


def test_the_threshold_keeps_its_rate_on_new_prompts():
    scores = torch.rand(2000, 149, generator=torch.Generator().manual_seed(0))
    # The scores are uniform, so the share of new ones over t is 1 - t.
    assert sum(1 - threshold_for(row, 0.02) for row in scores) / 2000 == pytest.approx(0.02, abs=0.001)


def test_a_rate_needs_enough_prompts():
    assert (supported_rate(500, None), supported_rate(19, None), supported_rate(999, 0.001)) == (
        0.005,
        0.05,
        0.001,
    )
    with pytest.raises(IndeError, match="at least 999"):
        supported_rate(998, 0.001)


def test_auc_counts_ties_as_half():
    assert auc(torch.tensor([1.0, 3.0]), torch.tensor([2.0, 1.0])) == 2.5 / 4
