"""What a chat request may hold. Anything else is a 400."""

import re
from typing import Annotated, Any, ClassVar, Literal

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    StrictBool,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic_core import ErrorDetails, from_json

from inde.defenses.base import Conversation, Message, Role
from inde.server.api.errors import ApiError
from inde.server.engine.base import Sampling

MAX_MESSAGES = 4096
_ROLES = {"system": Role.SYSTEM, "developer": Role.SYSTEM, "user": Role.USER, "assistant": Role.ASSISTANT}
_TokenLimit = Annotated[int, Field(strict=True, ge=1, le=2**31)]


class _Schema(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)
    # Unsupported fields, at the value that asks for what we do anyway. Clients send these unasked.
    neutral: ClassVar[dict[str, object]] = {}

    @model_validator(mode="before")
    @classmethod
    def _without_unset(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {
            key: value for key, value in data.items() if value is not None and value != cls.neutral.get(key)
        }


class _Part(_Schema):
    type: Literal["text"]
    text: str


class _Message(_Schema):
    neutral = {"tool_calls": [], "annotations": []}

    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[list[_Part], Field(fail_fast=True)] | None = None
    refusal: str | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _as_parts(cls, content: Any) -> Any:
        return [{"type": "text", "text": content}] if isinstance(content, str) else content

    @model_validator(mode="after")
    def _has_text(self) -> "_Message":
        if self.refusal is not None and self.role != "assistant":
            raise ValueError("only an assistant's message can have a refusal")
        if self.content is None and self.refusal is None:
            raise ValueError("a message needs content")
        return self

    def message(self) -> Message:
        text = "\n".join(part.text for part in self.content or ())
        return Message(_ROLES[self.role], text or self.refusal or "")


class StreamOptions(_Schema):
    neutral = {"include_obfuscation": False}

    include_usage: StrictBool = False
    continuous_usage_stats: StrictBool = False


class ChatRequest(_Schema):
    neutral = {
        "n": 1,
        "frequency_penalty": 0,
        "presence_penalty": 0,
        "logit_bias": {},
        "logprobs": False,
        "tools": [],
        "tool_choice": "none",
        "response_format": {"type": "text"},
        "store": False,
    }

    model: str
    messages: list[_Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    stream: StrictBool = False
    stream_options: StreamOptions | None = None
    max_tokens: _TokenLimit | None = None
    max_completion_tokens: _TokenLimit | None = None
    temperature: float = Field(1.0, strict=True, ge=0, le=2)
    top_p: float = Field(1.0, strict=True, ge=0, le=1)
    seed: int | None = Field(None, strict=True, ge=-(2**63), lt=2**64)
    stop: list[Annotated[str, Field(min_length=1, max_length=1000)]] = Field([], max_length=4, fail_fast=True)
    # They name the end user, and ask for nothing.
    user: str | None = None
    safety_identifier: str | None = None

    @field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    def conversation(self) -> Conversation:
        return tuple(message.message() for message in self.messages)

    def sampling(self) -> Sampling:
        return Sampling(
            self.max_completion_tokens or self.max_tokens, self.temperature, self.top_p, self.seed
        )


def parse_chat(body: bytes) -> ChatRequest:
    try:
        data = from_json(body)
    except ValueError as error:
        raise ApiError(400, f"The body is not valid JSON: {error}.", "invalid_json") from None
    if not isinstance(data, dict):
        raise ApiError(400, "The body must be a JSON object.", "invalid_json")
    try:
        chat = ChatRequest.model_validate(data)
    except ValidationError as error:
        raise _invalid(error.errors(include_url=False, include_input=False)[0]) from None
    if chat.stream_options and not chat.stream:
        raise ApiError(400, "`stream_options` needs `stream: true`.", "invalid_value", "stream_options")
    if chat.messages[-1].role == "assistant":
        message = "A last message from the assistant (a prefill) is not supported yet."
        raise ApiError(400, message, "unsupported_value", "messages")
    return chat


def _invalid(fault: ErrorDetails) -> ApiError:
    # An unknown field's name is the client's text, so only a plain identifier is repeated.
    steps = [
        f"[{s}]" if isinstance(s, int) else f".{s if re.fullmatch(r'[A-Za-z0-9_]{1,64}', s) else '?'}"
        for s in fault["loc"]
    ]
    param = "".join(steps).lstrip(".")
    if fault["type"] == "extra_forbidden":
        return ApiError(400, f"`{param}` is not supported.", "unsupported_parameter", param)
    return ApiError(400, f"`{param}`: {fault['msg'].removeprefix('Value error, ')}.", "invalid_value", param)
