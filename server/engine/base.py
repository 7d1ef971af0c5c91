"""The interface between the server and whatever runs the model."""

from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import torch
from torch import Tensor

from inde.artifacts.errors import IndeError
from inde.defenses.base import Intervention, Prompt, Reader

FinishReason = Literal["stop", "length", "halted"]


class EngineError(IndeError):
    """The engine failed this request, or has stopped."""


class QueueFull(IndeError):
    """Too many requests are waiting."""


class ContextOverflow(IndeError):
    """The prompt and its reply don't fit the context. Gateways know this error by its first words."""

    def __init__(self, context_length: int, asked: str) -> None:
        super().__init__(
            f"This model's maximum context length is {context_length} tokens. However, {asked}. "
            "Please shorten the messages or the completion."
        )


class UnknownToken(IndeError):
    """The prompt holds a token beyond the model's vocabulary."""


@dataclass(frozen=True)
class Sampling:
    max_tokens: int | None = None  # none: up to the end of the context; 0: read the prompt only
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int | None = None
    logprob_ids: tuple[int, ...] = ()  # tokens whose log-probability comes with each generated one


@dataclass(frozen=True)
class Reading:
    """A reader's result, on the CPU; none if the reader failed."""

    values: Tensor | None


@dataclass(frozen=True)
class Token:
    id: int
    ends_text: bool = False  # counted as generated, but no part of the reply's text
    logprobs: tuple[float, ...] = ()


@dataclass(frozen=True)
class Finish:
    reason: FinishReason


@dataclass(frozen=True)
class Started:
    """The request has left the queue."""


Event = Started | Reading | Token | Finish


@dataclass(frozen=True)
class Job:
    prompt: Prompt
    sampling: Sampling
    reader: Reader[Any] | None = None
    # Asked about each reading before the token that follows it is released.
    halts: Callable[[Reading], bool] = lambda reading: False
    intervention: Intervention | None = None


@dataclass(frozen=True)
class ModelInfo:
    layers: int
    hidden_size: int
    context_length: int
    device: torch.device
    dtype: torch.dtype
    kv_cache_bytes: int

    def reply_budget(self, prompt_tokens: int, max_tokens: int | None) -> int:
        room = self.context_length - prompt_tokens
        budget = max(1, room) if max_tokens is None else max_tokens
        if budget > room:
            raise ContextOverflow(
                self.context_length,
                f"you requested {prompt_tokens + budget} tokens "
                f"({prompt_tokens} in the messages, {budget} in the completion)",
            )
        return budget


@dataclass(frozen=True)
class Load:
    running: int
    waiting: int
    kv_cache_usage: float


class Engine(Protocol):
    info: ModelInfo

    def generate(self, job: Job) -> AsyncGenerator[Event]:
        """`Started`, a `Reading` if the job has a reader, tokens, and `Finish`. Closing it cancels the job.

        A reader of replies gets a further `Reading` before each token.
        Raises `ContextOverflow`, `UnknownToken` or `QueueFull` before any event, `EngineError` at any time.
        """

    def load(self) -> Load: ...

    def healthy(self) -> bool: ...

    def close(self) -> None: ...
