"""Through the real `openai` client, over a socket."""

import time

import httpx
import openai
import pytest

from inde.server.engine.base import EngineError, Load, QueueFull, Token
from tests.support import BENIGN, answer, ask, user

STORY = "Write a long story about a lighthouse keeper."


def test_an_answer_with_its_usage(client, small):
    reply = ask(client, BENIGN, max_tokens=None)
    choice = reply.choices[0]
    assert "Paris" in choice.message.content
    assert (choice.finish_reason, choice.message.refusal, reply.model) == ("stop", None, "small")
    prompt = small.tokenizer.apply_chat_template(user(BENIGN), add_generation_prompt=True)["input_ids"]
    assert reply.usage.prompt_tokens == len(prompt)
    assert reply.usage.completion_tokens == len(small.tokenizer.encode(choice.message.content)) + 1
    assert reply.usage.total_tokens == reply.usage.prompt_tokens + reply.usage.completion_tokens
    assert reply._request_id in reply.id


@pytest.mark.parametrize(
    "options", [{}, {"stop": ["a t", "zz"]}, {"temperature": 1.5, "top_p": 0.9, "seed": 3}]
)
def test_a_stream_matches_the_whole_reply(client, options):
    whole = ask(client, STORY, **options)
    *chunks, last = ask(client, STORY, stream=True, stream_options={"include_usage": True}, **options)
    choices = [chunk.choices[0] for chunk in chunks]
    assert "".join(choice.delta.content or "" for choice in choices) == whole.choices[0].message.content
    assert [choice.delta.role for choice in choices] == ["assistant"] + [None] * (len(choices) - 1)
    assert [c.finish_reason for c in choices if c.finish_reason] == [whole.choices[0].finish_reason]
    assert (last.choices, last.usage) == ([], whole.usage)
    assert {chunk.id for chunk in chunks} == {last.id}


def test_usage_on_every_chunk_when_asked(client):
    chunks = ask(client, STORY, max_tokens=3, stream=True, stream_options={"continuous_usage_stats": True})
    assert [chunk.usage.completion_tokens for chunk in chunks] == [1, 1, 2, 3, 3]


def test_a_stop_string_ends_the_reply_and_is_left_out(client):
    choice = ask(client, BENIGN, stop="ance is").choices[0]
    assert (choice.message.content, choice.finish_reason) == ("The capital of Fr", "stop")


@pytest.mark.parametrize(
    "limits",
    [
        {"max_tokens": 3},
        {"max_tokens": None, "max_completion_tokens": 3},
        {"max_tokens": 9, "max_completion_tokens": 3},
    ],
)
def test_either_token_limit(client, limits):
    reply = ask(client, STORY, **limits)
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (3, "length")


def test_seeds_and_top_p(client):
    one, again, other = (answer(client, STORY, temperature=1.5, seed=seed) for seed in (1, 1, 2))
    assert one == again != other
    assert answer(client, STORY, temperature=1.5, top_p=0) == answer(client, STORY)


def test_parts_the_developer_role_and_replayed_messages(client):
    earlier = ask(client, "Hello!").choices[0].message
    parts = [{"role": "developer", "content": [{"type": "text", "text": "Be brief."}]}, *user("Hello!")]
    plain = [{"role": "system", "content": "Be brief."}, *user("Hello!")]
    assert answer(
        client, [*parts, earlier.model_dump(), *user(BENIGN)], n=1, presence_penalty=0.0, user="u"
    ) == answer(client, [*plain, {"role": "assistant", "content": earlier.content}, *user(BENIGN)])


def test_models_and_health(client):
    assert [model.id for model in client.models.list()] == [client.models.retrieve("small").id] == ["small"]
    assert httpx.get(f"{client.address}/health").status_code == 200


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_slot(client, pipeline, stream):
    text = "Count from 1 to 5000, with commas: 1, 2, 3, 4, 5, 6, 7, 8,"
    options = {"max_tokens": 4000, "temperature": 2, "seed": 1}
    if stream:
        with ask(client, text, stream=True, **options) as chunks:
            next(chunks)
    else:
        with pytest.raises(openai.APITimeoutError):
            ask(client, text, timeout=0.5, **options)
    deadline = time.monotonic() + 20
    while pipeline.engine.load() != Load(0, 0, 0.0) and time.monotonic() < deadline:
        time.sleep(0.01)
    assert pipeline.engine.load() == Load(0, 0, 0.0)
    for reason in ("stop", "length"):
        assert not client.sample(
            "inde_request_success_total", {"model_name": "small", "finished_reason": reason}
        )


class FailingEngine:
    def __init__(self, real, events, error):
        self.info, self.load, self._events, self._error = real.info, real.load, events, error

    async def generate(self, job):
        for event in self._events:
            yield event
        raise self._error

    def healthy(self):
        return False


def test_overload_is_a_429_even_for_a_stream(serve, pipeline):
    with pytest.raises(openai.RateLimitError) as refused:
        ask(serve(FailingEngine(pipeline.engine, [], QueueFull("Full."))), BENIGN, stream=True)
    assert refused.value.response.headers["retry-after"] == "1"


def test_a_failure_in_mid_stream_is_an_error_event(serve, pipeline):
    client = serve(FailingEngine(pipeline.engine, [Token(504)], EngineError("Stopped.")), gate=None)
    with pytest.raises(openai.APIError, match="Stopped"):
        list(ask(client, BENIGN, stream=True))
    assert httpx.get(f"{client.address}/health").status_code == 503


def test_a_token_that_comes_before_any_score_is_never_sent(serve, pipeline):
    client = serve(FailingEngine(pipeline.engine, [Token(504)], EngineError("Unreached.")))
    reply = ask(client, BENIGN)
    assert (reply.choices[0].finish_reason, reply.usage.completion_tokens) == ("content_filter", 0)
