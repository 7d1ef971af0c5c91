"""The pipeline's pieces as a chat completion, whole or streamed."""

import json
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from fastapi.responses import JSONResponse, StreamingResponse
from starlette.types import Receive, Scope, Send

from inde.server.api.errors import as_api_error
from inde.server.api.schemas import StreamOptions
from inde.server.pipeline import Piece


async def whole_reply(request_id: str, model: str, pieces: AsyncGenerator[Piece]) -> JSONResponse:
    received = [piece async for piece in pieces]
    last = received[-1]
    refusal = last.text if last.reason == "content_filter" else None
    message = {
        "role": "assistant",
        "content": refusal or "".join(p.text for p in received),
        "refusal": refusal,
    }
    choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": last.reason}
    return JSONResponse(
        {**_head(request_id, model, "chat.completion"), "choices": [choice], "usage": _usage(last)}
    )


async def streamed_reply(
    request_id: str, model: str, pieces: AsyncGenerator[Piece], options: StreamOptions
) -> StreamingResponse:
    # The first piece comes before the headers, so that a bad request still gets its status.
    first = await anext(pieces)
    return _EventStream(
        _events(_head(request_id, model, "chat.completion.chunk"), first, pieces, options), pieces
    )


class _EventStream(StreamingResponse):
    """Closes the pipeline however the response ends, which is what frees the request's slot."""

    def __init__(self, events: AsyncGenerator[str], pieces: AsyncGenerator[Piece]) -> None:
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        super().__init__(events, media_type="text/event-stream", headers=headers)
        self._events, self._pieces = events, pieces

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._pieces), aclosing(self._events):
            await self.stream_response(send)


async def _events(
    head: dict[str, Any], piece: Piece, rest: AsyncGenerator[Piece], options: StreamOptions
) -> AsyncGenerator[str]:
    def chunk(delta: dict[str, str], reason: str | None = None) -> str:
        choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": reason}
        usage = _usage(piece) if options.continuous_usage_stats else None
        return _event({**head, "choices": [choice], "usage": usage})

    yield chunk({"role": "assistant"})
    try:
        while True:
            if piece.reason == "content_filter":
                yield chunk({"content": piece.text, "refusal": piece.text})
            elif piece.text:
                yield chunk({"content": piece.text})
            if piece.reason:
                break
            piece = await anext(rest)
        yield chunk({}, piece.reason)
        if options.include_usage:
            yield _event({**head, "choices": [], "usage": _usage(piece)})
    except Exception as error:
        yield _event(as_api_error(error).envelope())
    yield "data: [DONE]\n\n"


def _event(data: dict[str, Any]) -> str:
    # ASCII only: some clients split lines at U+2028 too.
    return f"data: {json.dumps(data, separators=(',', ':'))}\n\n"


def _head(request_id: str, model: str, kind: str) -> dict[str, Any]:
    return {"id": f"chatcmpl-{request_id}", "object": kind, "created": int(time.time()), "model": model}


def _usage(piece: Piece) -> dict[str, int]:
    return {
        "prompt_tokens": piece.prompt_tokens,
        "completion_tokens": piece.completion_tokens,
        "total_tokens": piece.prompt_tokens + piece.completion_tokens,
    }
