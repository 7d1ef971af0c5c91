"""Every failure in OpenAI's envelope."""

import logging
from dataclasses import dataclass, field
from typing import Any

from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from inde.server.chat.controls import TemplateRefusal
from inde.server.engine.base import ContextOverflow, EngineError, QueueFull, UnknownToken

logger = logging.getLogger(__name__)


@dataclass
class ApiError(Exception):
    status: int
    message: str
    code: str | None = None
    param: str | None = None
    headers: dict[str, str] = field(default_factory=dict)

    def envelope(self) -> dict[str, Any]:
        client_fault = "rate_limit_error" if self.status == 429 else "invalid_request_error"
        kind = "server_error" if self.status >= 500 else client_fault
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> JSONResponse:
        return JSONResponse(self.envelope(), self.status, self.headers)


def as_api_error(error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case HTTPException():
            return ApiError(error.status_code, f"{error.detail}.", headers=dict(error.headers or {}))
        case ContextOverflow():
            return ApiError(400, str(error), "context_length_exceeded", "messages")
        case TemplateRefusal() | UnknownToken():
            return ApiError(400, str(error), "invalid_value", "messages")
        case QueueFull():
            return ApiError(429, str(error), "queue_full", headers={"Retry-After": "1"})
        case EngineError():
            return ApiError(503, str(error), "engine_error")
    logger.error("A request failed", exc_info=error)
    return ApiError(500, "The server failed to handle the request.")
