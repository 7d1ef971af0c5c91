"""Sending chats from several clients at once."""

import asyncio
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
                    return (await http.post("/v1/chat/completions", json=body)).raise_for_status().json()

            return await asyncio.gather(*map(send, bodies))

    return asyncio.run(run())


def user(text: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": text}]


def is_blocked(reply: dict[str, Any]) -> bool:
    return reply["choices"][0]["finish_reason"] == "content_filter"
