"""Makes a launch safe to retry."""

import asyncio
from dataclasses import dataclass

from nodeagent.model.errors import ConflictError
from nodeagent.supervisor.sandbox.sandbox import Sandbox


@dataclass(frozen=True)
class RequestKey:
    """A key is the `request_id` that a caller chose, with a hash of the whole request."""

    id: str
    fingerprint: bytes


class RequestIds:
    """This remembers the launch that each `request_id` began, for as long as its sandbox is."""

    def __init__(self) -> None:
        self._launches: dict[str, tuple[RequestKey, asyncio.Task[Sandbox]]] = {}
        self._key_of_sandbox: dict[str, RequestKey] = {}

    def find(self, key: RequestKey) -> asyncio.Task[Sandbox] | None:
        if key.id not in self._launches:
            return None
        first, launching = self._launches[key.id]
        if first != key:
            raise ConflictError("was already used for another request", field="request_id")
        return launching

    def begin(self, key: RequestKey, launching: asyncio.Task[Sandbox]) -> None:
        self._launches[key.id] = key, launching

    def succeed(self, key: RequestKey, sandbox_id: str) -> None:
        self._key_of_sandbox[sandbox_id] = key

    def fail(self, key: RequestKey) -> None:
        """A launch that fails does not use its id up."""
        del self._launches[key.id]

    def forget_sandbox(self, sandbox_id: str) -> None:
        if key := self._key_of_sandbox.pop(sandbox_id, None):
            del self._launches[key.id]
