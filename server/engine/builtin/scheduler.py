"""Deciding which tokens run in each step."""

from collections import deque

from inde.server.engine.base import Started
from inde.server.engine.builtin.attention import Segment
from inde.server.engine.builtin.kv_cache import KVCache, blocks_for
from inde.server.engine.builtin.request import Request

Work = list[tuple[Request, Segment]]


class Scheduler:
    """First come, first served. When the cache is full, the newest request gives way and recomputes later."""

    def __init__(self, cache: KVCache, max_running: int, max_step_tokens: int) -> None:
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self._cache = cache
        self._max_running = max_running
        self._max_step_tokens = max_step_tokens

    def schedule(self) -> Work:
        self._make_room()
        work: Work = []
        budget = self._max_step_tokens
        # Decoding goes first, so that a long prompt never stalls a reply.
        queue = deque(sorted(self.running, key=lambda request: len(request.tokens) - request.computed > 1))
        while budget and (request := queue.popleft() if queue else self._admit()):
            end = min(len(request.tokens), request.computed + budget)
            work.append((request, Segment(request.computed, end, request.blocks)))
            budget -= end - request.computed
        return sorted(work, key=lambda item: (len(item[1]), item[1].end))

    def retire(self) -> None:
        for request in self.running:
            if request.done:
                self._cache.release(request.blocks)
        self.running = [request for request in self.running if not request.done]
        self.waiting = deque(request for request in self.waiting if not request.done)

    def _make_room(self) -> None:
        index = 0
        while index < len(self.running):
            request = self.running[index]
            if self._cache.grow(request.blocks, len(request.tokens)):
                index += 1
            else:
                newest = self.running.pop()
                self._cache.release(newest.blocks)
                newest.computed = 0
                self.waiting.appendleft(newest)

    def _admit(self) -> Request | None:
        if not self.waiting or len(self.running) >= self._max_running:
            return None
        request = self.waiting[0]
        # A spare block for each running request keeps a newcomer from being pushed straight out again.
        if blocks_for(len(request.tokens)) + len(self.running) > self._cache.free:
            return None
        self._cache.grow(request.blocks, len(request.tokens))
        self.running.append(self.waiting.popleft())
        if not request.started:
            request.started = True
            request.events.append(Started())
        return request
