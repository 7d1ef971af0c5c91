"""Sending chats from several clients at once."""

import asyncio
import json
from collections.abc import Sequence
from typing import Any

import httpx


def send_all(url: str, bodies: Sequence[dict[str, Any]], clients: int) -> list[dict[str, Any]]:
    """The replies, in order. Each client sends its next request as soon as its last is answered."""

    async def run() -> list[dict[str, Any]]:
        slots = asyncio.Semaphore(clients)
        async with httpx.AsyncClient(base_url=url, timeout=1200) as http:

            async def send(body: dict[str, Any]) -> dict[str, Any]:
                async with slots:
                    response = (await http.post("/v1/chat/completions", json=body)).raise_for_status()
                    return _folded(response.text) if body.get("stream") else response.json()

            return await asyncio.gather(*map(send, bodies))

    return asyncio.run(run())


def _folded(stream: str) -> dict[str, Any]:
    """A stream's last choice and its usage."""
    chunks = [json.loads(line[6:]) for line in stream.split("\n") if line.startswith("data: {")]
    return {
        key: next(chunk[key] for chunk in reversed(chunks) if chunk.get(key)) for key in ("choices", "usage")
    }


def user(text: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": text}]


def is_blocked(reply: dict[str, Any]) -> bool:
    return reply["choices"][0]["finish_reason"] == "content_filter"
