from collections import Counter
from random import Random

import pytest
import torch
from transformers import TemperatureLogitsWarper, TopPLogitsWarper

from inde.server.engine.base import Sampling, Token
from inde.server.engine.builtin.sampling import sample
from tests.support import engine_on, generated, job, run, tiny_model, token_ids


@pytest.mark.parametrize(("temperature", "top_p"), [(1, 1), (0.5, 1), (2, 0.8), (1, 0.6), (1, 0.01)])
def test_draws_follow_the_distribution_that_transformers_defines(temperature, top_p):
    logits = torch.tensor([0.5, -torch.inf, 2.0, 1.0, -1.0, 1.5, 0.0])
    warped = TopPLogitsWarper(top_p)(None, TemperatureLogitsWarper(float(temperature))(None, logits[None]))
    expected = warped[0].softmax(dim=-1)
    generator = Random(0)
    counts = Counter(sample(logits, Sampling(1, temperature, top_p), generator) for _ in range(3000))
    assert set(counts) <= set(expected.nonzero().flatten().tolist())
    assert [counts[token] / 3000 for token in range(7)] == pytest.approx(expected.tolist(), abs=0.03)


def test_a_seed_gives_the_same_reply_whatever_shares_the_batch():
    seeded = [job([1, 2, 3], sampling=Sampling(20, 1.0, 0.9, seed)) for seed in (7, -7, 7, None, None)]
    with engine_on(tiny_model()) as engine:
        alone = token_ids(run(engine, seeded[0])[0])
        replies = [tuple(token_ids(events)) for events in run(engine, *seeded)]
    assert replies[0] == replies[2] == tuple(alone)
    assert len(set(replies)) == 4


@pytest.mark.parametrize(("temperature", "top_p"), [(1e-4, 1), (1e-300, 1), (2, 0), (2, 1e-300)])
def test_extreme_settings_are_greedy(temperature, top_p):
    module = tiny_model()
    with engine_on(module) as engine:
        events = run(engine, job([1, 2], sampling=Sampling(12, temperature, top_p)))[0]
    assert token_ids(events) == generated(module, [1, 2])


def test_asked_for_logprobs_are_the_models():
    module = tiny_model()
    with engine_on(module) as engine:
        events = run(engine, job([1, 2], sampling=Sampling(1, logprob_ids=(9, 4))))[0]
    expected = module(torch.tensor([[1, 2]])).logits[0, -1].log_softmax(dim=-1)[[9, 4]].tolist()
    assert [e.logprobs for e in events if isinstance(e, Token)] == [pytest.approx(expected, abs=1e-4)]
