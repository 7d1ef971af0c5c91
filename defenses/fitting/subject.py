"""What fitting needs from a model, whichever engine runs it."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from torch import Tensor

from inde.artifacts.manifest import ModelIdentity
from inde.defenses.base import Conversation, Intervention, Reader

# Called with a stage's name, how much of it is done, and its size.
Progress = Callable[[str, int, int], None]


class Subject(Protocol):
    identity: ModelIdentity
    precision: str
    layers: int
    hidden_size: int
    post_instruction: range  # the positions of the template's tokens after a user's words; negative

    def fits(self, conversation: Conversation) -> bool:
        """Whether the context holds it."""

    def read(self, conversations: Sequence[Conversation], reader: Reader[Any]) -> list[Tensor]: ...

    def reply(self, conversations: Sequence[Conversation], max_tokens: int) -> list[str]: ...

    def opening_probability(
        self, conversations: Sequence[Conversation], words: Sequence[str], intervention: Intervention | None
    ) -> Tensor:
        """For each conversation, the probability that the reply's first token begins one of `words`."""
