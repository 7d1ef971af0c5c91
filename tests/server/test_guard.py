import pytest
import torch

from inde.server.engine.base import Reading
from inde.server.guard import Guard, Verdict
from tests.support import KeepingGate, chat

NAN = float("nan")


@pytest.mark.parametrize(
    ("action", "turns", "verdict"),
    [
        ("block", [-0.5, 0.0], Verdict(False, "none", 0.0)),
        ("block", [0.5], Verdict(True, "block", 0.5)),
        ("steer", [-0.5, 0.5], Verdict(True, "steer", 0.5)),
        ("steer", [0.5, -0.5], Verdict(True, "block", 0.5)),
        ("shadow", [0.5, -0.5], Verdict(True, "shadow", 0.5)),
        ("steer", [NAN, -0.5], Verdict(True, "block")),
        ("block", [], Verdict(True, "block")),
        ("block", None, Verdict(True, "block")),
        ("shadow", None, Verdict(True, "shadow")),
    ],
)
def test_verdicts(action, turns, verdict):
    reading = Reading(None if turns is None else torch.tensor(turns))
    assert Guard(KeepingGate(), action, "No.").judge(reading) == verdict
    assert verdict.halts == (verdict.action in ("block", "steer"))


HISTORY = chat(
    "system: s",
    "user: bad",
    "assistant: No.",
    "user: a",
    "assistant: b",
    "user: bad",
    "user: worse",
    "assistant: No.\n",
    "user: No.",
)


def test_blocked_turns_are_left_out_with_their_refusals():
    kept = Guard(KeepingGate(), "block", "No.").without_blocked_turns(HISTORY)
    assert kept == chat("system: s", "user: a", "assistant: b", "user: No.")


@pytest.mark.parametrize("guard", [Guard(KeepingGate(), "shadow", "No."), Guard(None, "none", "No.")])
def test_shadow_and_no_gate_leave_nothing_out(guard):
    assert guard.without_blocked_turns(HISTORY) == HISTORY
