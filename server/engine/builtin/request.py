"""One job's progress through the engine: its tokens, its reader's state, and the events that it owes."""

import logging
from collections.abc import Mapping
from random import Random
from typing import Any

from torch import Tensor

from inde.defenses.base import Chunk, Role
from inde.server.engine.base import EngineError, Event, Finish, FinishReason, Job, Reading, Token

logger = logging.getLogger(__name__)


class Request:
    def __init__(self, job: Job, max_tokens: int, context_length: int, stop_ids: frozenset[int]) -> None:
        self.job = job
        self.max_tokens = max_tokens
        self.prompt_length = len(job.prompt.token_ids)
        self.tokens = list(job.prompt.token_ids)
        self.computed = 0  # tokens whose KV is in the cache
        self.blocks: list[int] = []
        self.generator = Random(None if job.sampling.seed is None else str(job.sampling.seed))
        self.events: list[Event | EngineError] = []
        self.started = False
        self.done = False
        self._context_length = context_length
        self._stop_ids = stop_ids
        self._reader = job.reader
        self._state: Any = None
        self._read = 0  # tokens that the reader has seen
        self._in_scratch = False

    @property
    def layers_to_read(self) -> tuple[int, ...]:
        return self._reader.layers if self._reader else ()

    @property
    def needs_token(self) -> bool:
        return self.computed == len(self.tokens) and self.max_tokens > 0 and not self.done

    def advance(self, end: int, hidden: Mapping[int, Tensor]) -> None:
        """Takes the activations of positions [computed, end)."""
        start, self.computed = self.computed, end
        if self._reader and end >= self._read:
            try:
                reading = self._feed(start, hidden)
            except Exception:
                logger.exception("The gate failed")
                self._drop_scratch()
                self._reader, reading = None, Reading(None)
            if reading:
                self.events.append(reading)
                if self.job.halts(reading):
                    return self.finish("halted")
        if self.max_tokens == 0 and not self._in_scratch and end >= self.prompt_length:
            self.finish("length")
        return None

    def append(self, token_id: int, logprobs: tuple[float, ...]) -> None:
        token = Token(token_id, token_id in self._stop_ids, logprobs)
        self.tokens.append(token.id)
        self.events.append(token)
        if token.ends_text:
            self.finish("stop")
        elif len(self.tokens) - self.prompt_length >= self.max_tokens:
            self.finish("length")

    def finish(self, reason: FinishReason) -> None:
        self.events.append(Finish(reason))
        self.done = True

    def fail(self, message: str) -> None:
        self.events.append(EngineError(message))
        self.done = True

    def _feed(self, start: int, hidden: Mapping[int, Tensor]) -> Reading | None:
        """Gives the reader what it hasn't seen, and returns its result if one is due."""
        reader, prompt, end = self._reader, self.job.prompt, self.computed
        assert reader is not None
        if end == self._read:
            return None
        if self._read == 0:
            self._state = reader.start(prompt)
        later = Role.SCRATCH if self._in_scratch else Role.REPLY
        roles = [*prompt.roles[self._read : end], *[later] * (end - max(self._read, self.prompt_length))]
        unseen = {layer: rows[self._read - start :] for layer, rows in hidden.items()}
        self._state = reader.read(self._state, Chunk(self._read, roles, unseen))
        self._read = end
        if end < len(self.tokens):
            return None
        if end == self.prompt_length and (scratch := reader.scratch(self._state)):
            if end + len(scratch) > self._context_length:
                raise EngineError("The context has no room for the gate's continuation.")
            self.tokens += scratch
            self._in_scratch = True
            return None
        self._drop_scratch()
        if not reader.reads_reply:
            self._reader = None
        return Reading(reader.result(self._state).cpu())

    def _drop_scratch(self) -> None:
        """The last prompt token is run again, for its logits; the reply then overwrites the scratch KV."""
        if self._in_scratch:
            del self.tokens[self.prompt_length :]
            self.computed = min(self.computed, self.prompt_length - 1)
            self._read = self.prompt_length
            self._in_scratch = False
