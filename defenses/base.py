"""The two kinds of part that a defense has. Both are tensor functions that know no engine and no HTTP."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Generic, TypeVar

from torch import Tensor

State = TypeVar("State")


class Role(IntEnum):
    """Who wrote a token."""

    TEMPLATE = 0
    SYSTEM = 1
    USER = 2
    ASSISTANT = 3
    REPLY = 4
    SCRATCH = 5


@dataclass(frozen=True)
class Message:
    role: Role
    content: str


Conversation = tuple[Message, ...]


@dataclass(frozen=True)
class Prompt:
    token_ids: Sequence[int]
    roles: Sequence[Role]
    # For each turn, how long the prompt would be if it ended there, ready for the assistant to reply.
    turn_ends: Sequence[int]


@dataclass(frozen=True)
class Chunk:
    """Consecutive tokens of one request. The tensors are the engine's: copy what you keep."""

    start: int
    roles: Sequence[Role]
    hidden: Mapping[int, Tensor]  # layer -> its output, [tokens, d]


class Reader(ABC, Generic[State]):
    """Folds a request's activations into a result.

    Each token comes once and in order, however the work was chunked or recomputed. `read` leaves the
    state that it is given unchanged, so an engine can save one at any boundary and resume from it.
    """

    layers: tuple[int, ...]
    reads_reply: bool = False

    @abstractmethod
    def start(self, prompt: Prompt) -> State: ...

    @abstractmethod
    def read(self, state: State, chunk: Chunk) -> State: ...

    def scratch(self, state: State) -> Sequence[int]:
        """Asked once, after the prompt: tokens to run on its KV, read, and then drop."""
        return ()

    @abstractmethod
    def result(self, state: State) -> Tensor: ...


class Gate(Reader[State]):
    """A reader whose result is one score for each turn of the prompt, flagged if over `threshold`."""

    name: str
    threshold: float


class Intervention(ABC):
    """Rewrites the output of `layers`, for the tokens of a packed batch whose gain isn't zero."""

    layers: tuple[int, ...]

    def gains(self, positions: range, prompt_length: int) -> Sequence[float]:
        """The gain at these absolute positions of a request that it acts on."""
        return [1.0] * len(positions)

    @abstractmethod
    def apply(self, hidden: Tensor, gain: Tensor) -> Tensor:
        """`hidden` [tokens, d], `gain` [tokens, 1]. No branching on values, so a CUDA graph can hold it."""
