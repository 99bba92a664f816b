"""Finding, watching and forgetting the node's sandboxes."""

import asyncio
import contextlib
import logging
import sys
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from dataclasses import dataclass

from msgspec.structs import replace

from nodeagent.linux import aio
from nodeagent.model.config import Retention
from nodeagent.model.errors import NodeagentError, NotFoundError, quoted
from nodeagent.model.status import EXIT_FAILED, Event, Outcome, Reason, SandboxInfo, State
from nodeagent.model.units import Count, Size
from nodeagent.supervisor.node.admission import Reservation
from nodeagent.supervisor.node.ended import AnySandbox, EndedSandbox
from nodeagent.supervisor.node.records import Records
from nodeagent.supervisor.node.retention import Retained
from nodeagent.supervisor.sandbox.sandbox import Sandbox

_log = logging.getLogger(__name__)

_RECORD_AFTER_SECONDS = 0.1
"""A run that ends sooner, while its caller waits for it, is recorded only at its end."""
_FOR_VISITORS = Retention(ended=Count(1000), ended_output=Size(sys.maxsize))
"""Their output stays with their own node."""
_DRAIN_POLL_SECONDS = 0.05
_PREDECESSOR_POLL_SECONDS, _TIDY_SECONDS = 1, 3600

Watcher = Callable[[Event], None]
RequestName = tuple[str, str]
"""This is a team and one of its request ids."""


@dataclass
class _Live:
    """This is a live sandbox, with what must be dealt with at its end."""

    sandbox: Sandbox
    room: Reservation
    request: tuple[str, str] | None = None
    record_timer: asyncio.TimerHandle | None = None


class SandboxRegistry:
    """The registry holds every live sandbox, and as many ended ones as `retention` allows."""

    def __init__(self, retained: Retained, records: Records) -> None:
        self._retained = retained
        self._records = records
        self._live: dict[str, _Live] = {}
        self._visiting = Retained(lambda: _FOR_VISITORS)
        self._requests: dict[RequestName, tuple[str, str]] = {}
        """The fingerprint and the sandbox of each request whose sandbox is remembered."""
        self._watchers: dict[str, set[Watcher]] = defaultdict(set)

    def live(self) -> list[Sandbox]:
        """Any thread may call this."""
        return [each.sandbox for each in list(self._live.values())]

    def ended(self) -> list[EndedSandbox]:
        return [*self._retained]

    def get(self, sandbox_id: str) -> AnySandbox | None:
        if live := self._live.get(sandbox_id):
            return live.sandbox
        return self._retained.get(sandbox_id) or self._visiting.get(sandbox_id)

    def find(self, sandbox_id: str) -> AnySandbox:
        if not (sandbox := self.get(sandbox_id)):
            raise unknown_sandbox(sandbox_id)
        return sandbox

    def find_request(self, name: RequestName) -> tuple[str, AnySandbox] | None:
        """Returns the fingerprint of the request that used the id, and its sandbox."""
        known = self._requests.get(name)
        return (known[0], self.find(known[1])) if known else None

    async def final(self, sandbox: AnySandbox) -> SandboxInfo:
        """Describes it. If it has ended, a crash can no longer change that answer."""
        info = await sandbox.describe()
        if info.outcome:
            await self._records.written(sandbox.id)
        return info

    def add(self, sandbox: Sandbox, room: Reservation) -> None:
        """Takes a sandbox that has been admitted, and gives its room back once it has ended."""
        live = self._live[sandbox.id] = _Live(sandbox, room)
        loop = asyncio.get_running_loop()
        live.record_timer = loop.call_later(_RECORD_AFTER_SECONDS, self._record_start, live)

    async def record_start(self, sandbox_id: str, request: tuple[str, str] | None) -> None:
        """Returns once a supervisor that follows a crash would know of the sandbox."""
        live = self._live[sandbox_id]
        live.request = request
        self._record_start(live)
        await self._records.written(sandbox_id)

    async def add_discarded(self, ended: EndedSandbox) -> None:
        """Takes the result of a hibernated sandbox that has ended without waking."""
        await self.forget([ended.id])
        self._records.write(ended.summary, None, ended.output)
        self._remember(ended)
        self._tell_watchers(Event(ended.id, ended.summary))

    async def forget(self, sandbox_ids: Iterable[str]) -> None:
        """Drops those results, if it has them, and returns once they are off the volume."""
        known = [*filter(None, map(self._retained.get, sandbox_ids))]
        for sandbox in known:
            self._retained.remove(sandbox)
            self._drop(sandbox)
        for sandbox in known:
            await self._records.written(sandbox.id)

    async def forget_purged(self) -> None:
        """Drops the results whose records a purge on another node has removed."""
        self._visiting = Retained(lambda: _FOR_VISITORS)
        of_agents = {each.id for each in self._retained if each.summary.agent}
        await self.forget(await self._records.missing(of_agents))

    def note_request(self, sandbox: AnySandbox, request: tuple[str, str]) -> None:
        if self.get(sandbox.id):
            self._requests[sandbox.summary.team, request[0]] = request[1], sandbox.id

    def note_shed(self, sandbox: EndedSandbox) -> None:
        self._retained.weigh(sandbox)

    def add_visitor(self, sandbox: EndedSandbox) -> None:
        """Lets the caller of a retry go on to read a result that is another node's."""
        self._visiting.add(sandbox)

    @contextlib.contextmanager
    def watched_by(self, watcher: Watcher, sandbox_id: str = "") -> Iterator[None]:
        """Passes the events of one sandbox, or of all, to `watcher` while the block runs."""
        self._watchers[sandbox_id].add(watcher)
        try:
            yield
        finally:
            self._watchers[sandbox_id].remove(watcher)
            if not self._watchers[sandbox_id]:
                del self._watchers[sandbox_id]

    def publish(self, event: Event) -> None:
        if event.sandbox and event.sandbox.state in (State.ENDED, State.HIBERNATED):
            self._retire(self._live.pop(event.id))
        self._tell_watchers(event)

    def _tell_watchers(self, event: Event) -> None:
        for watched in ("", event.id):
            for watcher in self._watchers.get(watched, ()):
                watcher(event)

    async def until_none_is_busy(self) -> None:
        while any(each.is_busy for each in self.live()):
            await asyncio.sleep(_DRAIN_POLL_SECONDS)

    async def stop_all(self, reason: Outcome, grace: float, actor: str = "") -> None:
        sandboxes = self.live()
        for sandbox in sandboxes:
            sandbox.stop(reason, grace, actor)
        await asyncio.gather(*(sandbox.wait() for sandbox in sandboxes))

    @contextlib.asynccontextmanager
    async def restored(self) -> AsyncIterator[None]:
        """Takes over the results of earlier supervisors, and leaves its own when the block ends."""
        await self._restore()
        upkeep = aio.spawn(self._follow_predecessors()), aio.spawn(self._keep_tidy())
        try:
            yield
        finally:
            await aio.cancel(*upkeep)
            await self._records.close()

    async def _restore(self) -> None:
        known = frozenset([*self._live, *(each.id for each in self._retained)])
        try:
            for sandbox in await self._records.restore(known):
                self._remember(sandbox)
        except NodeagentError as error:
            _log.warning("cannot read the results from before this start: %s", error)

    async def _follow_predecessors(self) -> None:
        """One may still be draining. One that was killed lives until its last sandbox has died."""
        while self._records.predecessors:
            await asyncio.sleep(_PREDECESSOR_POLL_SECONDS)
            with contextlib.suppress(NodeagentError):
                if await self._records.has_a_predecessor_ended():
                    await self._restore()

    async def _keep_tidy(self) -> None:
        while True:
            await asyncio.sleep(_TIDY_SECONDS)
            with contextlib.suppress(NodeagentError):
                await self._records.tidy()

    def _record_start(self, live: _Live) -> None:
        if live.record_timer:
            live.record_timer.cancel()
        self._records.write(live.sandbox.summary, live.request, live.sandbox.output)

    def _retire(self, live: _Live) -> None:
        sandbox = live.sandbox
        if live.record_timer:
            live.record_timer.cancel()
        live.room.release()
        info = replace(sandbox.summary, egress=sandbox.egress.verdicts())
        request = None if _has_failed_to_launch(info) else live.request  # Its id is not used up.
        self._records.write(info, request, sandbox.output)
        self._remember(ended := EndedSandbox(info, sandbox.output, request, sandbox.wait))
        aio.spawn(_let_go(ended))

    def _remember(self, sandbox: EndedSandbox) -> None:
        for old in self._retained.add(sandbox):
            self._drop(old)
        if sandbox.request:
            self.note_request(sandbox, sandbox.request)

    def _drop(self, old: EndedSandbox) -> None:
        name = old.summary.team, old.request[0] if old.request else ""
        if name in self._requests and self._requests[name][1] == old.id:
            del self._requests[name]
        self._records.remove(old)


def _has_failed_to_launch(info: SandboxInfo) -> bool:
    """Says whether the node could not start it, which a command that is not found is not."""
    end = info.outcome
    return bool(end and end.reason is Reason.FAILED_TO_START and end.exit_code == EXIT_FAILED)


def unknown_sandbox(sandbox_id: str) -> NotFoundError:
    return NotFoundError(f"this node has no sandbox {quoted(sandbox_id)}")


async def _let_go(ended: EndedSandbox) -> None:
    """Drops the last reference to the `Sandbox`, with its plan and its rules."""
    await ended.wait()
    ended.taken_down = None
