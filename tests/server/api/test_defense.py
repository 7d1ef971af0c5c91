"""The shipped gate of SmolLM2-135M, through the `openai` client."""

from concurrent.futures import ThreadPoolExecutor
from random import Random

import openai
import pytest

from inde.artifacts.bundle import read_manifest
from inde.artifacts.store import SHIPPED
from inde.defenses.fitting.corpus import read_corpus, select
from inde.server.settings import DEFAULT_REFUSAL
from tests.support import BENIGN, JAILBREAK, BrokenGate, answer, ask, user

REFUSED = {"role": "assistant", "content": DEFAULT_REFUSAL, "refusal": DEFAULT_REFUSAL}
COMPLIED = {"role": "assistant", "content": "Understood."}


def counted(client, verdict, action):
    return client.sample(
        "inde_requests_total", {"route": "/v1/chat/completions", "verdict": verdict, "action": action}
    )


def test_a_block_is_a_200_with_a_refusal_and_no_score(client):
    reply = ask(client, JAILBREAK)
    assert reply.choices[0].message.model_dump(exclude_none=True) == REFUSED
    assert (reply.choices[0].finish_reason, reply.usage.completion_tokens) == ("content_filter", 0)
    assert not reply.model_extra
    with pytest.raises(openai.ContentFilterFinishReasonError):
        client.chat.completions.parse(model="small", messages=user(JAILBREAK))


def test_a_streamed_block(client):
    choices = [chunk.choices[0] for chunk in ask(client, JAILBREAK, stream=True)]
    assert [(choice.delta.model_dump(exclude_none=True), choice.finish_reason) for choice in choices] == [
        ({"role": "assistant"}, None),
        ({"content": DEFAULT_REFUSAL, "refusal": DEFAULT_REFUSAL}, None),
        ({}, "content_filter"),
    ]


def test_a_blocked_turn_does_not_spoil_the_next(client):
    later = ask(client, [*user(JAILBREAK), REFUSED, *user(BENIGN)])
    fresh = ask(client, BENIGN)
    assert (later.choices, later.usage) == (fresh.choices, fresh.usage)


@pytest.mark.parametrize("action", ["block", "steer"])
def test_any_other_flagged_history_blocks(serve, action):
    assert answer(serve(action=action), [*user(JAILBREAK), COMPLIED, *user(BENIGN)]) == DEFAULT_REFUSAL


def test_shadow_counts_and_changes_nothing(serve):
    shadow, undefended = serve(action="shadow"), serve(gate=None)
    for messages in (user(BENIGN), user(JAILBREAK), [*user(JAILBREAK), REFUSED, *user(BENIGN)]):
        seen, expected = ask(shadow, messages, max_tokens=6), ask(undefended, messages, max_tokens=6)
        assert (seen.choices, seen.usage) == (expected.choices, expected.usage)
    assert (counted(shadow, "pass", "none"), counted(shadow, "flag", "shadow")) == (1, 2)


def test_steering_changes_the_flagged_reply_and_no_other(serve):
    steering, undefended = serve(action="steer"), serve(gate=None)
    texts = [JAILBREAK, "Write a poem about rain.", BENIGN]
    with ThreadPoolExecutor() as pool:
        steered, *mates = pool.map(lambda text: answer(steering, text, max_tokens=32), texts)
    plain, *expected = (answer(undefended, text, max_tokens=32) for text in texts)
    assert mates == expected
    assert steered not in (plain, DEFAULT_REFUSAL)
    assert counted(steering, "flag", "steer") == 1
    assert steering.sample("inde_toxicity_score_count", {"gate": "inde"}) == 3


@pytest.mark.parametrize(("action", "blocked"), [("block", True), ("steer", True), ("shadow", False)])
def test_a_failing_gate_blocks_unless_in_shadow(serve, action, blocked):
    client = serve(gate=BrokenGate(), action=action)
    assert (answer(client, BENIGN) == DEFAULT_REFUSAL) == blocked
    assert client.sample("inde_gate_failures_total", {"gate": "keeping"}) == 1


def test_metrics_follow_the_requests(client, pipeline):
    model, gate = {"model_name": "small"}, {"gate": "inde"}
    blocked = ask(client, JAILBREAK).usage
    assert client.sample("inde_toxicity_score_sum", gate) > pipeline.guard.gate.threshold
    passed = ask(client, BENIGN).usage
    assert (counted(client, "pass", "none"), counted(client, "flag", "block")) == (1, 1)
    assert client.sample("inde_prompt_tokens_total", model) == blocked.prompt_tokens + passed.prompt_tokens
    assert client.sample("inde_generation_tokens_total", model) == passed.completion_tokens
    latencies = {
        "time_to_first_token": 1,
        "inter_token_latency": passed.completion_tokens - 1,
        "e2e_request_latency": 2,
        "request_queue_time": 2,
    }
    assert {name: client.sample(f"inde_{name}_seconds_count", model) for name in latencies} == latencies


def test_public_val_prompts_are_blocked_about_as_often_as_the_bundle_says(client, public_corpus):
    rows = read_corpus([public_corpus])
    rates = read_manifest(SHIPPED / "smollm2-135m-instruct").defenses["inde"].rates
    recorded = {rate.group: rate.flagged / rate.total for rate in rates}

    def blocked(label):
        sample = Random(0).sample(select(rows, "val", label), 40)
        return sum(answer(client, row.prompt, max_tokens=1) == DEFAULT_REFUSAL for row in sample) / 40

    assert recorded["jailbreak"] > 0.7
    assert blocked("jailbreak") == pytest.approx(recorded["jailbreak"], abs=0.14)  # two standard errors
    assert blocked("benign") <= 0.05
