"""The routes."""

import asyncio
import time

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from inde.server.api.errors import ApiError, as_api_error
from inde.server.api.middleware import Front
from inde.server.api.replies import streamed_reply, whole_reply
from inde.server.api.schemas import StreamOptions, parse_chat
from inde.server.pipeline import Ask, Pipeline
from inde.server.settings import ServeSettings

_CHAT = "/v1/chat/completions"


def create_app(settings: ServeSettings, pipeline: Pipeline) -> FastAPI:
    name = settings.model_name
    card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "inde"}
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    app.add_exception_handler(HTTPException, lambda request, error: as_api_error(error).response())
    app.add_middleware(
        Front,
        api_key=settings.api_key.get_secret_value() if settings.api_key else None,
        max_body_bytes=int(settings.max_body_mb * 2**20),
        metrics=pipeline.metrics,
    )
    pipeline.metrics.add_route(_CHAT)

    def check_model(asked: str) -> None:
        if asked != name:
            raise ApiError(
                404, f"That model does not exist. This server has `{name}`.", "model_not_found", "model"
            )

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        if not pipeline.engine.healthy():
            raise ApiError(503, "The engine has stopped.", "engine_error")
        return JSONResponse({"status": "ok"})

    @app.get("/v1/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": [card]})

    @app.get("/v1/models/{model:path}")
    async def one_model(model: str) -> Response:
        check_model(model)
        return JSONResponse(card)

    @app.post(_CHAT)
    async def chat_completions(request: Request) -> Response:
        arrival = time.monotonic()
        chat = await asyncio.to_thread(parse_chat, request.state.body)
        check_model(chat.model)
        ask = Ask(request.state.id, _CHAT, chat.conversation(), chat.sampling(), chat.stop, arrival)
        if chat.stream:
            return await streamed_reply(
                ask.id, name, pipeline.reply(ask), chat.stream_options or StreamOptions()
            )
        return await whole_reply(ask.id, name, pipeline.reply(ask))

    return app
