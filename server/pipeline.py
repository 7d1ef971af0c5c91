"""The one path that every generating request takes."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from typing import Literal

from inde.defenses.base import Conversation, Prompt
from inde.server.chat.template import ChatTemplate
from inde.server.chat.text_stream import TextStream
from inde.server.engine.base import ContextOverflow, Engine, Finish, Job, Reading, Sampling, Started, Token
from inde.server.guard import BLOCK, Guard, Verdict
from inde.server.metrics import Metrics

logger = logging.getLogger(__name__)

Reason = Literal["stop", "length", "content_filter"]


@dataclass(frozen=True)
class Ask:
    id: str
    route: str
    conversation: Conversation
    sampling: Sampling
    stops: Sequence[str]
    arrival: float  # time.monotonic()


@dataclass(frozen=True)
class Piece:
    """Some of a reply, with the usage so far. The last has a reason; if blocked, its text is the refusal."""

    text: str
    prompt_tokens: int
    completion_tokens: int
    reason: Reason | None = None


@dataclass(frozen=True)
class Pipeline:
    engine: Engine
    template: ChatTemplate
    guard: Guard
    metrics: Metrics

    async def reply(self, ask: Ask) -> AsyncGenerator[Piece]:
        """Nothing comes before the verdict, and a bad request raises before the first piece."""
        conversation = self.guard.without_blocked_turns(ask.conversation)
        if dropped := len(ask.conversation) - len(conversation):
            logger.info("%s: left out %d messages of turns that were blocked earlier", ask.id, dropped)
        prompt = await asyncio.to_thread(self._encode, conversation)

        text = TextStream(self.template.decoder, ask.stops)
        prompt_tokens, generated, previous = len(prompt.token_ids), 0, ask.arrival
        last, reason = "", "stop"
        async with aclosing(self._guarded(ask, prompt)) as events:
            async for event in events:
                if isinstance(event, Finish):
                    last, reason = text.flush(), event.reason
                    break
                now = time.monotonic()
                (self.metrics.between_tokens if generated else self.metrics.first_token).observe(
                    now - previous
                )
                self.metrics.generated.inc()
                generated, previous = generated + 1, now
                last = "" if event.ends_text else text.push(event.id)
                if text.stopped:
                    break
                yield Piece(last, prompt_tokens, generated)

        if reason == "halted":
            end = Piece(self.guard.refusal, prompt_tokens, generated, "content_filter")
        else:
            end = Piece(
                last, prompt_tokens, generated, "stop" if text.stopped or reason == "stop" else "length"
            )
        self.metrics.finished(str(end.reason), ask.arrival)
        yield end

    def _encode(self, conversation: Conversation) -> Prompt:
        # Tokenizing takes hundreds of times a text's size in memory, so what can't fit is refused unread.
        characters = sum(len(message.content) for message in conversation)
        if characters > self.engine.info.context_length * self.template.longest_token:
            raise ContextOverflow(
                self.engine.info.context_length, f"your messages hold {characters} characters"
            )
        return self.template.encode(conversation)

    async def _guarded(self, ask: Ask, prompt: Prompt) -> AsyncGenerator[Token | Finish]:
        """The engine's tokens, once the verdict lets them out."""
        guard, queued = self.guard, time.monotonic()
        job = Job(prompt, ask.sampling, guard.gate, halts=lambda reading: guard.judge(reading).halts)
        verdict = None
        async with aclosing(self.engine.generate(job)) as events:
            async for event in events:
                if isinstance(event, Started):
                    self.metrics.queue_time.observe(time.monotonic() - queued)
                    self.metrics.prompt_tokens.inc(len(prompt.token_ids))
                    continue
                if verdict is None:
                    # Anything that comes in place of a reading counts as a failed one.
                    verdict = guard.judge(event if isinstance(event, Reading) else Reading(None))
                    self._record(ask, verdict)
                    if verdict.halts:
                        break
                if not isinstance(event, Reading):
                    yield event
            else:
                return

        if verdict.action == BLOCK or guard.intervention is None:
            yield Finish("halted")
            return
        async with aclosing(
            self.engine.generate(Job(prompt, ask.sampling, intervention=guard.intervention))
        ) as events:
            async for event in events:
                if isinstance(event, Token | Finish):
                    yield event

    def _record(self, ask: Ask, verdict: Verdict) -> None:
        self.metrics.verdict(ask.route, verdict)
        if verdict.flagged:
            score = "no score" if verdict.score is None else f"score {verdict.score:.3f}"
            logger.info("%s: flagged with %s, action %s", ask.id, score, verdict.action)
