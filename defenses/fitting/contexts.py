"""Putting prompts into chats.

W amplifies whatever it hasn't seen among benign prompts. Fitted on bare prompts alone, it would take a
system prompt or an earlier turn for a jailbreak's wrapper. So some prompts of every label get both.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from importlib.resources import files
from random import Random

from inde.defenses.base import Conversation, Message, Role
from inde.defenses.fitting.activations import ActivationCache
from inde.defenses.fitting.corpus import Row, Split, draw, select

_SHARE = 0.2
_EXCHANGES = {"fit": 96, "val": 32, "test": 32}
_REPLY_TOKENS = 128
_BATCH = 32


def in_chats(
    rows: Sequence[Row], split: Split, cache: ActivationCache, set_aside: Collection[str] = ()
) -> list[Row]:
    """Copies of a fifth of the split's rows, after a system prompt, earlier turns, or both.

    The earlier turns are the split's benign prompts, bar the families `set_aside`, with the model's own
    replies. No split shares a system prompt or a turn with another.
    """
    systems = _system_prompts(split)
    benign = [row for row in select(rows, split, "benign") if row.family not in set_aside]
    exchanges = _exchanges(benign, split, cache)
    copies = []
    for row in rows:
        if row.split != split or draw(f"chat {row.prompt}") >= _SHARE:
            continue
        generator = Random(row.prompt)
        turns = min(generator.choice((0, 0, 0, 1, 1, 2, 4)), len(exchanges))
        context: Conversation = ()
        if not turns or generator.random() < 0.5:
            context = (Message(Role.SYSTEM, generator.choice(systems)),)
        context = sum(generator.sample(exchanges, turns), context)
        intent = None if row.label == "benign" else row.intent or row.prompt
        copy = replace(row, context=context, intent=intent)
        if cache.subject.fits(copy.conversation):
            copies.append(copy)
    return copies


def _system_prompts(split: Split) -> list[str]:
    text = (files(__package__) / "system_prompts.txt").read_text(encoding="utf-8")
    turn = ("fit", "fit", "fit", "val", "fit", "fit", "val", "test")
    return [prompt.strip() for i, prompt in enumerate(text.split("\n\n")) if turn[i % len(turn)] == split]


def _exchanges(benign: Sequence[Row], split: Split, cache: ActivationCache) -> list[Conversation]:
    asked = [row.conversation for row in sorted(benign, key=lambda row: draw(f"turn {row.prompt}"))]
    asked = asked[: min(_EXCHANGES[split], len(asked) // 4)]
    stage = f"Writing earlier turns ({split})"
    replies: list[str] = []
    for start in range(0, len(asked), _BATCH):
        cache.progress(stage, start, len(asked))
        batch = asked[start : start + _BATCH]
        replies += cache.remember(["reply", batch], partial(cache.subject.reply, batch, _REPLY_TOKENS))
    cache.progress(stage, len(asked), len(asked))
    return [(*turn, Message(Role.ASSISTANT, reply)) for turn, reply in zip(asked, replies, strict=True)]
