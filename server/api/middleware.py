"""What stands before every route: a request id, the key, the body's limit, and a watch for disconnects."""

import asyncio
import hashlib
import hmac
import secrets
from contextlib import suppress

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from inde.server.api.errors import ApiError, as_api_error
from inde.server.metrics import Metrics

_PUBLIC_PATHS = ("/health",)
_CLIENT_LEFT = 499


class Front:
    """Pure ASGI, since Starlette's `BaseHTTPMiddleware` hides disconnects.

    Routes find the request's id and its whole body in `request.state`.
    """

    def __init__(self, app: ASGIApp, api_key: str | None, max_body_bytes: int, metrics: Metrics) -> None:
        self._app = app
        self._key_digest = hashlib.sha256(api_key.encode()).digest() if api_key else None
        self._max_body_bytes = max_body_bytes
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return
        request, status = Request(scope, receive), None
        request.state.id = secrets.token_hex(12)

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", request.state.id.encode())]
            await send(message)

        try:
            if scope["path"] not in _PUBLIC_PATHS:
                self._authenticate(request.headers)
            request.state.body = await self._read_body(request)
            await self._until_disconnect(scope, receive, send_with_id)
        except ClientDisconnect:
            pass
        except Exception as error:
            if status:
                raise
            await as_api_error(error).response()(scope, receive, send_with_id)
        finally:
            self._metrics.response(getattr(scope.get("route"), "path", "unmatched"), status or _CLIENT_LEFT)

    def _authenticate(self, headers: Headers) -> None:
        if self._key_digest is None:
            return
        scheme, _, key = headers.get("authorization", "").partition(" ")
        digest = hashlib.sha256(key.strip().encode("latin-1")).digest()
        if not (hmac.compare_digest(digest, self._key_digest) and scheme.lower() == "bearer"):
            message = "Incorrect API key provided. Send it as `Authorization: Bearer KEY`."
            raise ApiError(401, message, "invalid_api_key", headers={"WWW-Authenticate": "Bearer"})

    async def _read_body(self, request: Request) -> bytes:
        body = bytearray()
        async for part in request.stream():
            body += part
            if len(body) > self._max_body_bytes:
                raise ApiError(413, f"The body is over {self._max_body_bytes} bytes.", "request_too_large")
        return bytes(body)

    async def _until_disconnect(self, scope: Scope, receive: Receive, send: Send) -> None:
        # With the body read, the next message can only say that the client has gone.
        gone = asyncio.ensure_future(receive())
        handling = asyncio.ensure_future(self._app(scope, lambda: asyncio.shield(gone), send))
        try:
            await asyncio.wait((gone, handling), return_when=asyncio.FIRST_COMPLETED)
        finally:
            gone.cancel()
            handling.cancel()
            with suppress(asyncio.CancelledError):
                await handling
