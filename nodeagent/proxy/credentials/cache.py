"""This module gets secrets from the supervisor."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable

from nodeagent.ipc.secrets import SecretRequest, SecretValue
from nodeagent.linux import channel, file_stamps

Key = tuple[str, str, bool]
"""It holds a sandbox's id, a secret's name, and `SecretRequest.only_to_mask`."""


class SecretCache:
    """The cache keeps each secret for a moment, and fetches it again if its file changes."""

    def __init__(self, send: Callable[[SecretRequest], Awaitable[None]]) -> None:
        self._send = send
        self._serials = itertools.count(1)
        self._wanted: dict[int, tuple[Key, asyncio.Future[SecretValue]]] = {}
        self._kept: dict[Key, tuple[SecretValue, list[int]]] = {}

    def kept(self, sandbox: str, name: str, only_to_mask: bool = False) -> SecretValue | None:
        """Returns the secret if it is cached, and its file has not changed."""
        kept = self._kept.get((sandbox, name, only_to_mask))
        return kept[0] if kept and file_stamps.stamps(kept[1]) == kept[0].stamps else None

    async def fetch(self, sandbox: str, name: str, only_to_mask: bool) -> SecretValue:
        if kept := self.kept(*(key := (sandbox, name, only_to_mask))):
            return kept
        serial, answered = next(self._serials), asyncio.Future[SecretValue]()
        await self._send(SecretRequest(sandbox, serial, name, only_to_mask))
        self._wanted[serial] = key, answered
        return await answered

    def take(self, answer: SecretValue, fds: list[int], keep_seconds: float) -> None:
        """Gives the supervisor's answer to the waiting `fetch`, and takes over the descriptors."""
        key, answered = self._wanted.pop(answer.serial)
        if not answered.done():
            answered.set_result(answer)
        if answer.stamps is None or key in self._kept:
            channel.close_all(fds)
        else:
            self._kept[key] = answer, fds
            asyncio.get_running_loop().call_later(keep_seconds, self._drop, key)

    def _drop(self, key: Key) -> None:
        channel.close_all(self._kept.pop(key)[1])
