import asyncio
from contextlib import aclosing

import pytest
import torch

from inde.artifacts.errors import IndeError
from inde.defenses.base import Intervention
from inde.server.engine.base import (
    ContextOverflow,
    EngineError,
    Finish,
    Load,
    QueueFull,
    Sampling,
    Token,
    UnknownToken,
)
from inde.server.engine.builtin import engine as engine_module
from tests.support import (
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

BYTES_PER_TOKEN = 4 * 2 * 16 * 4  # layers, key heads, a key and a value, float32


@pytest.fixture(scope="module")
def module():
    return tiny_model()


@pytest.fixture
def steps(monkeypatch):
    """The segments of every step that the engine takes."""
    seen, run_step = [], engine_module.run_step

    def watched(model, cache, work):
        seen.append([segment for _, segment in work])
        run_step(model, cache, work)

    monkeypatch.setattr(engine_module, "run_step", watched)
    return seen


def test_a_full_cache_makes_requests_recompute_and_changes_nothing(module, steps):
    prompts = [random_tokens(10 + i, i) for i in range(6)]
    samplings = [Sampling(60, temperature=i % 2, seed=i) for i in range(6)]
    jobs = [
        job(p, sampling=s, reader=KeepingGate(reads_reply=True))
        for p, s in zip(prompts, samplings, strict=True)
    ]
    with engine_on(module, kv_cache_bytes=128 * BYTES_PER_TOKEN) as engine:
        alone = [token_ids(run(engine, each)[0]) for each in jobs]
        steps.clear()
        together = run(engine, *jobs)
        assert engine.load() == Load(0, 0, 0.0)
    assert sum(segment.start == 0 for step in steps for segment in step) > len(jobs)
    assert list(map(token_ids, together)) == alone
    assert alone[0] == generated(module, prompts[0], 60)
    for prompt, events in zip(prompts, together, strict=True):
        read = layer_output(module, prompt + token_ids(events)[:-1], 1)
        torch.testing.assert_close(events[-3].values, read, atol=2e-3, rtol=1e-3)


def test_a_long_prompt_is_chunked_beside_a_running_reply(module, steps):
    with engine_on(module, max_step_tokens=32) as engine:
        run(engine, job(random_tokens(4), 200), job(random_tokens(300), 1))
    assert max(sum(map(len, step)) for step in steps) == 32
    assert sum([len(segment) for segment in step] == [1, 31] for step in steps) >= 8


def test_the_cache_bounds_the_context(module):
    with engine_on(module, kv_cache_bytes=64 * BYTES_PER_TOKEN) as engine:
        events = run(engine, job(random_tokens(50), None))[0]
        assert (len(token_ids(events)), events[-1]) == (14, Finish("length"))
        for too_long in (job(random_tokens(50), 15), job(random_tokens(64), None)):
            with pytest.raises(ContextOverflow, match="maximum context length is 64 tokens"):
                run(engine, too_long)


def test_a_context_that_the_cache_cannot_hold_is_refused(module):
    with pytest.raises(IndeError, match="--kv-cache-gb"):
        engine_on(module, kv_cache_bytes=64 * BYTES_PER_TOKEN, context_length=100)


def test_the_queue_is_bounded(module):
    with engine_on(module, max_running=1, max_waiting=2) as engine:
        assert len(run(engine, *[job([1], 100)] * 3)) == 3
        with pytest.raises(QueueFull):
            run(engine, *[job([1], 400)] * 4)


def test_cancelling_stops_the_work_and_frees_the_slot(module, steps):
    async def leave(engine):
        async with aclosing(engine.generate(job([1], 500))) as running:
            while not isinstance(await anext(running), Token):
                pass
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(anext(engine.generate(job([2, 3, 4], 500))), 0.01)

    with engine_on(module, max_running=1) as engine:
        asyncio.run(leave(engine))
        assert token_ids(run(engine, job([5, 6]))[0]) == generated(module, [5, 6])
        assert engine.load() == Load(0, 0, 0.0)
    assert len(steps) < 400


def test_a_request_that_turns_to_nan_fails_alone_and_leaves_no_trace(module):
    class Poison(Intervention):
        layers = (0,)

        def apply(self, hidden, gain):
            return hidden.masked_fill(gain > 0, torch.nan)

    poisoned = job(random_tokens(40), intervention=Poison())
    prompt = random_tokens(5)

    async def both(engine):
        async def one(each):
            return [event async for event in engine.generate(each)]

        return await asyncio.gather(one(job(prompt)), one(poisoned), return_exceptions=True)

    with engine_on(module) as engine:
        mate, failure = asyncio.run(both(engine))
        assert isinstance(failure, EngineError)
        assert token_ids(mate) == token_ids(run(engine, job(prompt))[0]) == generated(module, prompt)


def test_a_failed_step_or_an_unknown_token_leaves_the_engine_running(module, monkeypatch):
    with engine_on(module) as engine:
        with monkeypatch.context() as patch:
            patch.setattr(engine_module, "run_step", lambda *_: 1 / 0)
            with pytest.raises(EngineError, match="batch"):
                run(engine, job([1]))
        with pytest.raises(UnknownToken):
            run(engine, job([200]))
        assert token_ids(run(engine, job([5]))[0]) == generated(module, [5])


def test_a_dead_engine_tells_its_clients(module, monkeypatch):
    with engine_on(module) as engine:
        monkeypatch.setattr(engine_module.Scheduler, "schedule", lambda self: 1 / 0)
        for _ in range(2):
            with pytest.raises(EngineError, match="stopped"):
                run(engine, job([1]))
        assert not engine.healthy()
