import pytest
import torch

from inde.artifacts.errors import IndeError
from inde.artifacts.manifest import Site
from inde.defenses.base import Chunk, Prompt
from inde.defenses.inde import InDeGate, Steer, Weights


@pytest.fixture
def weights():
    torch.manual_seed(0)
    return Weights(torch.randn(8), torch.randn(8), torch.randn(8, 3), torch.randn(3, 8))


def test_toxicity_is_equation_16(weights):
    h = torch.randn(8)
    h_hat = (torch.eye(8) + weights.W_left @ weights.W_right) @ h - weights.v
    torch.testing.assert_close(
        weights.toxicity(h[None])[0], h_hat @ weights.r / (h_hat.norm() * weights.r.norm())
    )


@pytest.mark.parametrize("size", [1, 3, 20])
def test_the_gate_scores_each_turn_however_it_is_chunked(weights, size):
    hidden = torch.randn(20, 8)
    gate = InDeGate(weights, Site(layer=4, position=-2), 0.0)
    state = gate.start(Prompt([0] * 20, [], (7, 20)))
    for start in range(0, 20, size):
        chunk = Chunk(start, [], {4: hidden[start : start + size]})
        gate.read(state, chunk)  # a state that was saved can be resumed twice
        state = gate.read(state, chunk)
    torch.testing.assert_close(gate.result(state), weights.toxicity(hidden[[5, 18]]))


def test_steering_is_equation_18_and_exact_at_zero_gain(weights):
    h = torch.randn(2, 8)
    steered = Steer(weights.r, 0, 2.0).apply(h, torch.tensor([[1.0], [0.0]]))
    assert torch.equal(steered, torch.stack([h[0] + 2 * weights.r, h[1]]))
    with pytest.raises(IndeError, match="positive"):
        Steer(weights.r, 0, -1.0)


@pytest.mark.parametrize(
    "change",
    [
        {"r": torch.zeros(8)},
        {"v": torch.ones(7)},
        {"v": torch.full([8], torch.nan)},
        {"W_right": torch.ones(8, 3)},
    ],
)
def test_unusable_weights_are_refused_by_name(weights, change):
    with pytest.raises(IndeError, match=f"tensor {next(iter(change))} "):
        Weights.of(vars(weights) | change)
