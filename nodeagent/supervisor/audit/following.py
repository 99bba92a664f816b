"""Lists the trail's files once for all of a node's readers."""

import asyncio
import contextvars
import time
from pathlib import Path

from nodeagent.linux import aio
from nodeagent.model.errors import NodeagentError
from nodeagent.supervisor.audit.reading import Listing, list_chains
from nodeagent.supervisor.volume_steps import step

_POLL_SECONDS = 0.2
_REST_FACTOR = 10
"""However many readers ask, each listing is followed by a rest this many times its CPU time."""


class Watcher:
    """The watcher polls while any follower waits, so that an idle follower costs nothing."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._latest: Listing = {}
        self._starting: set[asyncio.Future[Listing]] = set()
        self._following: set[asyncio.Future[Listing]] = set()
        self._is_wanted_now = asyncio.Event()
        self._is_polling = False
        self._cost = 0.0

    async def current(self) -> Listing:
        """Returns a listing that was made after this call."""
        self._is_wanted_now.set()
        return await self._wait_among(self._starting)

    async def changed_from(self, seen: Listing) -> Listing:
        """Returns a newer listing, once the trail has changed."""
        return await self._wait_among(self._following) if self._latest is seen else self._latest

    async def _wait_among(self, waiting: set[asyncio.Future[Listing]]) -> Listing:
        waiting.add(answer := asyncio.Future[Listing]())
        if not self._is_polling:
            self._is_polling = True
            # In an empty context, or all would wait for the share of the team that came first.
            contextvars.Context().run(aio.spawn, self._poll())
        try:
            return await answer
        finally:
            waiting.discard(answer)

    async def _poll(self) -> None:
        try:
            while self._starting or self._following:
                wanted = aio.spawn(self._is_wanted_now.wait())
                await asyncio.wait([wanted], timeout=_POLL_SECONDS)
                wanted.cancel()
                self._is_wanted_now.clear()
                await self._list_and_answer([*self._starting])
                await asyncio.sleep(_REST_FACTOR * self._cost)
        finally:
            self._is_polling = False

    def _list(self) -> Listing:
        began = time.thread_time()
        listing = list_chains(self._directory, self._latest)
        self._cost = time.thread_time() - began
        return listing

    async def _list_and_answer(self, starting: list[asyncio.Future[Listing]]) -> None:
        try:
            listing = await step(self._list)
        except NodeagentError as error:
            for answer in (*starting, *self._following):
                if not answer.done():
                    answer.set_exception(error)
            return
        if listing != self._latest:
            self._latest = listing
            starting += self._following
        for answer in starting:
            if not answer.done():
                answer.set_result(self._latest)
