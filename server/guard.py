"""Policy: what a gate's reading means for a request."""

from dataclasses import dataclass
from typing import Any

from inde.defenses.base import Conversation, Gate, Intervention, Message, Role
from inde.server.engine.base import Reading

NONE, BLOCK, SHADOW = "none", "block", "shadow"


@dataclass(frozen=True)
class Verdict:
    flagged: bool = False
    action: str = NONE  # what is done to this request
    score: float | None = None  # none without a gate, or if it failed

    @property
    def halts(self) -> bool:
        return self.action not in (NONE, SHADOW)


@dataclass(frozen=True)
class Guard:
    gate: Gate[Any] | None
    action: str
    refusal: str
    intervention: Intervention | None = None  # the one that `action` names, if any

    def judge(self, reading: Reading) -> Verdict:
        if self.gate is None:
            return Verdict()
        closed = SHADOW if self.action == SHADOW else BLOCK
        turns = reading.values
        if turns is None or not len(turns) or not turns.isfinite().all():
            return Verdict(True, closed)
        *history, latest = turns.tolist()
        score = max([*history, latest])
        # An intervention can't take back a reply that already stands in the history.
        if any(earlier > self.gate.threshold for earlier in history):
            return Verdict(True, closed, score)
        if latest > self.gate.threshold:
            return Verdict(True, self.action, score)
        return Verdict(False, NONE, score)

    def without_blocked_turns(self, conversation: Conversation) -> Conversation:
        """Leaves out each refusal of ours with what it answered, so one block doesn't spoil a whole chat."""
        if self.gate is None or self.action == SHADOW:
            return conversation
        kept: list[Message] = []
        turn: list[Message] = []
        for message in conversation:
            if message.role is not Role.ASSISTANT:
                turn.append(message)
                continue
            if message.content.strip() == self.refusal.strip():
                kept += [asked for asked in turn if asked.role is Role.SYSTEM]
            else:
                kept += [*turn, message]
            turn = []
        return (*kept, *turn)
