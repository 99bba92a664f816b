"""Gets secrets from the supervisor, and keeps each for a moment while its file is unchanged."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable

from nodeagent.ipc.proxy import SecretRequest, SecretValue
from nodeagent.linux import channel, file_stamps

Key = tuple[str, str]
"""A sandbox, and a secret's name."""


class SecretCache:
    def __init__(self, send: Callable[[SecretRequest], Awaitable[None]]) -> None:
        self._send = send
        self._serials = itertools.count(1)
        self._wanted: dict[int, tuple[Key, asyncio.Future[bytes | None]]] = {}
        self._kept: dict[Key, tuple[SecretValue, list[int]]] = {}

    async def fetch(self, sandbox: str, name: str) -> bytes | None:
        kept = self._kept.get((sandbox, name))
        if kept and file_stamps.stamps(kept[1]) == kept[0].stamps:
            return kept[0].value
        serial, answered = next(self._serials), asyncio.get_running_loop().create_future()
        await self._send(SecretRequest(sandbox, serial, name))
        self._wanted[serial] = (sandbox, name), answered
        value: bytes | None = await answered
        return value

    def take(self, answer: SecretValue, fds: list[int], keep_seconds: float) -> None:
        key, answered = self._wanted.pop(answer.serial)
        if not answered.done():
            answered.set_result(answer.value)
        if answer.stamps is None or key in self._kept:
            channel.close_all(fds)
        else:
            self._kept[key] = answer, fds
            asyncio.get_running_loop().call_later(keep_seconds, self._drop, key)

    def _drop(self, key: Key) -> None:
        channel.close_all(self._kept.pop(key)[1])
