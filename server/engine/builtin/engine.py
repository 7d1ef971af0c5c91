"""The built-in engine: one thread that steps the model, and the queue in front of it."""

import asyncio
import logging
import threading
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable, Iterable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass

import torch

from inde.artifacts.errors import IndeError
from inde.server.engine.base import EngineError, Event, Finish, Job, Load, ModelInfo, QueueFull, UnknownToken
from inde.server.engine.builtin.kv_cache import BLOCK, KVCache, bytes_per_block
from inde.server.engine.builtin.model import Model
from inde.server.engine.builtin.request import Request
from inde.server.engine.builtin.runner import run_step
from inde.server.engine.builtin.scheduler import Scheduler
from inde.server.engine.builtin.support import adapt

logger = logging.getLogger(__name__)

_CPU_KV_CACHE_BYTES = 2 * 2**30
_CUDA_KV_CACHE_SHARE = 0.8
_Inbox = asyncio.Queue[Event | EngineError]


@dataclass(frozen=True)
class Limits:
    max_running: int = 64
    max_waiting: int = 256
    max_step_tokens: int | None = None
    kv_cache_bytes: int | None = None
    context_length: int | None = None


@dataclass(frozen=True)
class _Client:
    loop: asyncio.AbstractEventLoop
    inbox: _Inbox


class BuiltinEngine:
    """`load` runs on the engine's thread: a second thread with torch work would bring a second OpenMP
    pool, and OpenMP answers more threads than cores by putting them to sleep between operations."""

    def __init__(self, load: Callable[[], Model], limits: Limits, stop_ids: Iterable[int] = ()) -> None:
        self._limits = limits
        self._wake = threading.Condition()
        self._clients: dict[Request, _Client] = {}
        self._arrived: list[Request] = []
        self._cancelled: list[Request] = []
        self._closed = False
        ready: Future[None] = Future()
        self._thread = threading.Thread(
            target=self._run, args=(load, stop_ids, ready), name="engine", daemon=True
        )
        self._thread.start()
        ready.result()

    async def generate(self, job: Job) -> AsyncGenerator[Event]:
        budget = self.info.reply_budget(len(job.prompt.token_ids), job.sampling.max_tokens)
        if max(job.prompt.token_ids) >= self._model.config.vocab_size:
            raise UnknownToken("A message holds a token that the tokenizer has and the model doesn't.")
        for part in (job.reader, job.intervention):
            if part and not all(0 <= layer < self.info.layers for layer in part.layers):
                raise EngineError(f"The defense uses a layer that this model of {self.info.layers} lacks.")
        request = Request(job, budget, self.info.context_length, self._stop_ids)
        client = _Client(asyncio.get_running_loop(), asyncio.Queue())
        with self._wake:
            if self._closed:
                raise EngineError("The engine has stopped.")
            if len(self._clients) >= self._limits.max_running + self._limits.max_waiting:
                raise QueueFull("The server is at capacity. Try again shortly.")
            self._clients[request] = client
            self._arrived.append(request)
            self._wake.notify()
        try:
            while not isinstance(event := await client.inbox.get(), Finish):
                if isinstance(event, EngineError):
                    raise event
                yield event
            yield event
        finally:
            with self._wake:
                if self._clients.pop(request, None):
                    self._cancelled.append(request)
                    self._wake.notify()

    def load(self) -> Load:
        waiting = len(self._scheduler.waiting) + len(self._arrived)
        return Load(len(self._scheduler.running), waiting, 1 - self._cache.free / self._cache.capacity)

    def healthy(self) -> bool:
        return not self._closed

    def close(self) -> None:
        with self._wake:
            self._closed = True
            self._wake.notify()
        self._thread.join()

    @torch.inference_mode()
    def _run(self, load: Callable[[], Model], stop_ids: Iterable[int], ready: Future[None]) -> None:
        try:
            self._start(load(), stop_ids)
        except Exception as error:
            ready.set_exception(error)
            return
        ready.set_result(None)
        try:
            while self._collect():
                self._step()
        except Exception:
            logger.exception("The engine died")
        finally:
            with self._wake:
                self._closed = True
                stranded = list(self._clients)
            for request in stranded:
                request.fail("The engine has stopped.")
            self._deliver(stranded)

    def _start(self, model: Model, stop_ids: Iterable[int]) -> None:
        anatomy, limits, on_cuda = adapt(model), self._limits, model.device.type == "cuda"
        if (limits.context_length or 0) > anatomy.context_length:
            raise IndeError(f"--max-context is over this model's limit of {anatomy.context_length} tokens.")
        context = limits.context_length or anatomy.context_length
        size = limits.kv_cache_bytes or (
            int(torch.cuda.mem_get_info(model.device)[0] * _CUDA_KV_CACHE_SHARE)
            if on_cuda
            else _CPU_KV_CACHE_BYTES
        )
        block_bytes = bytes_per_block(anatomy.kv_shapes, model.dtype)
        blocks = size // block_bytes
        if blocks * BLOCK < (limits.context_length or 1):
            raise IndeError(f"The KV cache holds only {blocks * BLOCK} tokens. Raise --kv-cache-gb.")
        if blocks * BLOCK < context:
            context = blocks * BLOCK
            logger.warning("The KV cache limits the context to %d tokens; --kv-cache-gb raises it", context)

        self._model = model
        try:
            self._cache = KVCache(anatomy.kv_shapes, blocks, model.dtype, model.device)
        except RuntimeError:
            raise IndeError(
                f"There is no room for a KV cache of {size >> 30} GiB. Lower --kv-cache-gb."
            ) from None
        step_tokens = limits.max_step_tokens or (2048 if on_cuda else 512)
        self._scheduler = Scheduler(self._cache, limits.max_running, step_tokens)
        ends = model.module.generation_config.eos_token_id
        self._stop_ids = frozenset([*stop_ids, *([ends] if isinstance(ends, int) else ends or ())])
        self.info = ModelInfo(
            len(model.layers),
            model.config.hidden_size,
            context,
            model.device,
            model.dtype,
            blocks * block_bytes,
        )

    def _collect(self) -> bool:
        """Takes in arrivals and cancellations, and waits until there is work. False once closed."""
        scheduler = self._scheduler
        with self._wake:
            self._wake.wait_for(
                lambda: self._closed or self._arrived or scheduler.running or scheduler.waiting
            )
            scheduler.waiting += self._arrived
            for request in self._cancelled:
                request.done = True
            if self._cancelled:
                scheduler.retire()
            self._arrived, self._cancelled = [], []
            return not self._closed

    def _step(self) -> None:
        if not (work := self._scheduler.schedule()):
            return
        requests = [request for request, _ in work]
        self._deliver(requests)
        try:
            run_step(self._model, self._cache, work)
        except Exception:
            logger.exception("A step failed")
            for request in requests:
                request.fail("The model failed on this request's batch.")
            # Raises again, and so stops the engine, if the fault has left the device unusable.
            torch.ones(1, device=self.info.device).item()
        self._scheduler.retire()
        self._deliver(requests)

    def _deliver(self, requests: Iterable[Request]) -> None:
        """Wakes each event loop once, however many of its requests have news."""
        mail: dict[asyncio.AbstractEventLoop, list[tuple[_Inbox, Event | EngineError]]] = defaultdict(list)
        with self._wake:
            for request in requests:
                if request.events and (client := self._clients.get(request)):
                    mail[client.loop] += [(client.inbox, event) for event in request.events]
                    request.events.clear()
                    if request.done:
                        del self._clients[request]
        for loop, letters in mail.items():
            with suppress(RuntimeError):  # the loop has closed, so nobody is listening
                loop.call_soon_threadsafe(_post, letters)


def _post(letters: list[tuple[_Inbox, Event | EngineError]]) -> None:
    for inbox, event in letters:
        inbox.put_nowait(event)
