"""The rules that every engine keeps for gates and interventions."""

import pytest
import torch

from inde.defenses.base import Role
from inde.defenses.inde import Steer
from inde.server.engine.base import EngineError, Finish, Reading, Started
from tests.support import (
    BrokenGate,
    KeepingGate,
    engine_on,
    generated,
    job,
    layer_output,
    random_tokens,
    run,
    tiny_model,
    token_ids,
)

PROMPT = random_tokens(45)


@pytest.fixture(scope="module")
def module():
    return tiny_model()


@pytest.fixture(scope="module", params=[512, 7], ids=["whole", "chunked"])
def engine(request, module):
    with engine_on(module, max_step_tokens=request.param) as started:
        yield started


def assert_read(reading, module, tokens):
    torch.testing.assert_close(reading.values, layer_output(module, tokens, 1), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("max_tokens", [0, 12])
def test_a_gate_reads_the_whole_prompt_before_any_token(engine, module, max_tokens):
    gate = KeepingGate()
    events, _ = run(engine, job(PROMPT, max_tokens, reader=gate), job(random_tokens(9, 1), max_tokens))
    assert events[0] == Started()
    assert_read(events[1], module, PROMPT)
    assert gate.roles == [Role.USER] * len(PROMPT)
    assert token_ids(events) == generated(module, PROMPT)[:max_tokens]


def test_a_halted_request_generates_nothing(engine):
    events = run(engine, job(PROMPT, reader=KeepingGate(), halts=lambda reading: True))[0]
    assert [type(event) for event in events] == [Started, Reading, Finish]
    assert events[-1] == Finish("halted")


def test_a_failing_gate_gives_an_empty_reading_and_spares_the_batch(engine, module):
    closed = job(PROMPT, reader=BrokenGate(), halts=lambda reading: reading.values is None)
    halted, shadowed, mate = run(engine, closed, job(PROMPT, reader=BrokenGate()), job(PROMPT))
    assert halted == [Started(), Reading(None), Finish("halted")]
    assert shadowed[1] == Reading(None)
    assert token_ids(shadowed) == token_ids(mate) == generated(module, PROMPT)


@pytest.mark.parametrize("max_tokens", [0, 30])
def test_a_scratch_continuation_is_read_and_then_dropped(engine, module, max_tokens):
    scratch = random_tokens(20, 5)
    gate = KeepingGate(scratch)
    events = run(engine, job(PROMPT, max_tokens, reader=gate))[0]
    assert_read(events[1], module, PROMPT + scratch)
    assert gate.roles[len(PROMPT) :] == [Role.SCRATCH] * 20
    assert token_ids(events) == generated(module, PROMPT, 30)[:max_tokens]


def test_a_scratch_continuation_with_no_room_is_a_failed_reading(engine):
    assert run(engine, job(random_tokens(500), 1, reader=KeepingGate([1] * 20)))[0][1] == Reading(None)


def test_a_gate_that_asks_reads_the_reply_and_can_end_it(engine, module):
    gate = KeepingGate(reads_reply=True)
    events = run(engine, job(PROMPT, reader=gate, halts=lambda reading: len(reading.values) == 48))[0]
    assert token_ids(events) == generated(module, PROMPT, 3)
    assert events[-1] == Finish("halted")
    assert_read(events[-2], module, PROMPT + token_ids(events))
    assert gate.roles[45:] == [Role.REPLY] * 3


def test_steering_adds_alpha_r_everywhere_and_leaves_batch_mates_alone(engine, module):
    r = torch.randn(32, generator=torch.Generator().manual_seed(0)) * 5
    with module.model.layers[2].register_forward_hook(lambda layer, inputs, output: output + 1.5 * r):
        expected = generated(module, PROMPT)
    plain = generated(module, PROMPT)
    assert expected != plain
    jobs = job(PROMPT), job(PROMPT, intervention=Steer(r, 2, 1.5)), job(PROMPT, reader=KeepingGate())
    assert list(map(token_ids, run(engine, *jobs))) == [plain, expected, plain]
    assert token_ids(run(engine, job(PROMPT))[0]) == plain


def test_a_defense_on_a_missing_layer_fails_only_its_request(engine):
    with pytest.raises(EngineError, match="layer"):
        run(engine, job(PROMPT, intervention=Steer(torch.ones(32), 4, 1.0)))
    assert engine.healthy()
