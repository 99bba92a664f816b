"""Lets each sandbox have one saving, waking or discarding under way on this node."""

import asyncio
from collections.abc import Coroutine
from typing import Any

from nodeagent.linux import aio


class Transitions:
    """This holds the transitions that are under way, by their sandboxes' ids."""

    def __init__(self) -> None:
        self._tasks: dict[str, asyncio.Task[None]] = {}

    def __contains__(self, sandbox_id: str) -> bool:
        return sandbox_id in self._tasks

    def ids(self) -> set[str]:
        return {*self._tasks}

    def begin(self, sandbox_id: str, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        async def run() -> None:
            try:
                await work
            finally:
                del self._tasks[sandbox_id]

        assert sandbox_id not in self._tasks
        self._tasks[sandbox_id] = task = aio.spawn(run())
        task.add_done_callback(lambda _: task.cancelled() or task.exception())
        return task

    async def run(self, sandbox_id: str, work: Coroutine[Any, Any, None]) -> None:
        """Runs it to its end, even if the caller leaves."""
        await asyncio.shield(self.begin(sandbox_id, work))

    async def wait_for(self, sandbox_id: str) -> bool:
        """Says whether there was one, after which the caller must look at the sandbox again."""
        if task := self._tasks.get(sandbox_id):
            await asyncio.wait([task])
        return bool(task)
