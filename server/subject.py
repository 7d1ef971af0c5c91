"""A model on an engine, as fitting and the start-up checks use it."""

import asyncio
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from inde.artifacts.manifest import ModelIdentity
from inde.defenses.base import Conversation, Intervention, Reader
from inde.server.chat.template import ChatTemplate
from inde.server.engine.base import Engine, EngineError, Event, Job, Reading, Sampling, Token


class EngineSubject:
    def __init__(self, engine: Engine, template: ChatTemplate, identity: ModelIdentity, at_once: int) -> None:
        self.engine, self.template, self.identity = engine, template, identity
        self.precision = str(engine.info.dtype)
        self.layers = engine.info.layers
        self.hidden_size = engine.info.hidden_size
        self.post_instruction = template.post_instruction
        self._at_once = at_once

    def fits(self, conversation: Conversation) -> bool:
        return self._room(conversation) > 0

    def read(self, conversations: Sequence[Conversation], reader: Reader[Any]) -> list[Tensor]:
        jobs = [Job(self.template.encode(each), Sampling(max_tokens=0), reader) for each in conversations]
        results = [
            event.values for events in self._run(jobs) for event in events if isinstance(event, Reading)
        ]
        if any(values is None or not values.isfinite().all() for values in results):
            raise EngineError(
                "The model's activations can't be read, or aren't finite. Try `--dtype float32`."
            )
        return [values for values in results if values is not None]

    def reply(self, conversations: Sequence[Conversation], max_tokens: int) -> list[str]:
        jobs = [
            Job(self.template.encode(each), Sampling(min(max_tokens, self._room(each))))
            for each in conversations
        ]
        return [self.template.decoder.decode([token.id for token in tokens]) for tokens in self._tokens(jobs)]

    def opening_probability(
        self, conversations: Sequence[Conversation], words: Sequence[str], intervention: Intervention | None
    ) -> Tensor:
        ids = {self.template.decoder.encode(word, add_special_tokens=False).ids[0] for word in words}
        sampling = Sampling(max_tokens=1, logprob_ids=tuple(ids))
        jobs = [
            Job(self.template.encode(each), sampling, intervention=intervention) for each in conversations
        ]
        return torch.tensor([tokens[0].logprobs for tokens in self._tokens(jobs)]).exp().sum(dim=-1)

    def _room(self, conversation: Conversation) -> int:
        return self.engine.info.context_length - len(self.template.encode(conversation).token_ids)

    def _tokens(self, jobs: Sequence[Job]) -> list[list[Token]]:
        return [[event for event in events if isinstance(event, Token)] for events in self._run(jobs)]

    def _run(self, jobs: Sequence[Job]) -> list[list[Event]]:
        async def run_all() -> list[list[Event]]:
            slots = asyncio.Semaphore(self._at_once)

            async def run(job: Job) -> list[Event]:
                async with slots:
                    return [event async for event in self.engine.generate(job)]

            return await asyncio.gather(*map(run, jobs))

        return asyncio.run(run_all())
