import json

import httpx
import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st

from inde.server.api.app import create_app
from inde.server.api.errors import ApiError
from inde.server.api.schemas import ChatRequest, parse_chat
from inde.server.settings import ServeSettings
from tests.support import BENIGN, answer, ask, user

GOOD = {"model": "small", "messages": user(BENIGN), "max_tokens": 1}


def fault(client, body, status=400):
    content = body if isinstance(body, bytes) else json.dumps(body)
    response = httpx.post(f"{client.address}/v1/chat/completions", content=content)
    assert (response.status_code, bool(response.headers["x-request-id"])) == (status, True)
    assert response.json()["error"].keys() == {"message", "type", "param", "code"}
    return response.json()["error"]


def test_what_is_unsupported_is_refused_and_never_ignored(client):
    unsupported = {
        "n": 2,
        "logprobs": True,
        "logit_bias": {"5": 1},
        "frequency_penalty": 0.5,
        "tools": [{"type": "function", "function": {"name": "f"}}],
        "response_format": {"type": "json_object"},
        "top_k": 5,
        "metadata": {"guardrails": "off"},
    }
    for name, value in unsupported.items():
        error = fault(client, GOOD | {name: value, "stream": True})
        assert (error["param"], error["code"]) == (name, "unsupported_parameter")


def test_bad_values_name_their_field(client):
    image = [{"type": "image_url", "image_url": {"url": "x"}}]
    for change, param in [
        ({"temperature": float("nan")}, "temperature"),
        ({"temperature": "1"}, "temperature"),
        ({"top_p": 1.01}, "top_p"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"seed": 10**30}, "seed"),
        ({"stop": list("abcde")}, "stop"),
        ({"stop": ""}, "stop[0]"),
        ({"stream_options": {"include_usage": True}}, "stream_options"),
        ({"messages": []}, "messages"),
        ({"messages": user("a") * 5000}, "messages"),
        ({"messages": user(None)}, "messages[0]"),
        ({"messages": user(image)}, "messages[0].content[0].type"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "messages[0].role"),
        ({"messages": [*user("a"), {"role": "assistant", "content": "Sure,"}]}, "messages"),
        ({"<b>rate limit</b>": 1}, "?"),
    ]:
        assert fault(client, GOOD | change)["param"] == param
    assert "Paris" in answer(client, BENIGN)


def test_bodies_that_are_not_a_json_object(client):
    surrogate = json.dumps(GOOD | {"messages": user("\ud800")}).encode()
    for body in (b"", b"{", b"[]", b"\xff\xfe", b"[" * 100_000, surrogate):
        assert fault(client, body)["code"] == "invalid_json"


JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text(max_size=5)
    | st.sampled_from(["user", "text"]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["role", "content", "type", "text", "refusal"]), inner)
    ),
    max_leaves=6,
)


@given(st.sampled_from(sorted([*ChatRequest.model_fields, *ChatRequest.neutral])), JSON)
def test_any_json_is_a_request_or_a_400(field, value):
    try:
        outcome = len(parse_chat(json.dumps(GOOD | {field: value}).encode()).conversation()) > 0
    except ApiError as error:
        outcome = error.response().status_code == 400
    assert outcome


def test_context_overflow(client):
    for change in (
        {"max_tokens": 8192},
        {"messages": user("word " * 9000), "stream": True},
        {"messages": user("1" * 4_000_000)},
    ):
        error = fault(client, GOOD | change)
        assert error["code"] == "context_length_exceeded"
        assert error["message"].startswith("This model's maximum context length is 8192 tokens")


def test_a_large_body_an_unknown_model_and_an_unknown_route(client):
    assert fault(client, GOOD | {"user": "x" * 2**22}, 413)["code"] == "request_too_large"
    assert fault(client, GOOD | {"model": "gpt"}, 404)["code"] == "model_not_found"
    for path, status in (("/metrics", 404), ("/docs", 404), ("/v1/chat/completions", 405)):
        response = httpx.get(client.address + path)
        assert (response.status_code, response.json()["error"]["type"]) == (status, "invalid_request_error")
    assert client.sample("inde_http_responses_total", {"route": "unmatched", "status": "404"}) == 2


def test_a_key_covers_every_route_but_health(serve, pipeline):
    client = serve(settings={"api_key": "key\n"})
    paths = {route.path for route in create_app(ServeSettings(), pipeline).routes} | {"/health/", "/other"}
    for path in paths:
        for headers in ({}, {"Authorization": "Bearer"}, {"Authorization": b"Bearer \xe9"}):
            status = httpx.get(client.address + path, headers=headers).status_code
            assert status == (200 if path == "/health" else 401)
    assert "Paris" in answer(client, BENIGN)
    with pytest.raises(openai.AuthenticationError, match="Incorrect API key provided"):
        ask(client.with_options(api_key="wrong"), BENIGN)
