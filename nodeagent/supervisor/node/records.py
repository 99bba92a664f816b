"""Writes each sandbox's record to the volume, and reads back those of earlier supervisors."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime

from msgspec.structs import replace

from nodeagent.linux import aio
from nodeagent.model.errors import NodeagentError
from nodeagent.model.status import EXIT_FAILED, Outcome, Reason, SandboxInfo, State, Usage
from nodeagent.supervisor.node.ended import EndedSandbox
from nodeagent.supervisor.sandbox.commands import output_log
from nodeagent.supervisor.sandbox.commands.output_log import OutputLog
from nodeagent.supervisor.storage.storage import Storage
from nodeagent.supervisor.volume import lookups
from nodeagent.supervisor.volume.results import Record, Results
from nodeagent.supervisor.volume.spool import Spool, UnnamedSpool

_log = logging.getLogger(__name__)

_NODE_DIED = Outcome(Reason.NODE_LOST, EXIT_FAILED, "its node died")
_PATIENCE_SECONDS = 5


class Records:
    """This keeps one node's results on the volume. A private node has no name, and keeps none."""

    def __init__(self, storage: Storage, node: str | None) -> None:
        self._storage = storage
        self._results = None if node is None else Results(storage.layout, node)
        self._writing: dict[str, asyncio.Task[None]] = {}
        self._problem = ""
        self.predecessors: set[str] = set()
        """The supervisors of this name whose records `restore` left, since they were alive."""

    def spool(self, sandbox_id: str) -> Spool:
        if not self._results:
            return UnnamedSpool(self._storage.layout.root)
        return self._results.spool(sandbox_id)

    def write(self, info: SandboxInfo, request: tuple[str, str] | None, output: OutputLog) -> None:
        """Has the sandbox recorded as it now is, in the background."""

        async def append(results: Results) -> None:
            await output.saved()
            record = Record(info, self._storage.liveness.name, request, output.end, output.size)
            await self._storage.run(results.append, record)

        if results := self._results:
            self._in_order(info.id, lambda: append(results))

    def remove(self, sandbox: EndedSandbox) -> None:
        async def remove() -> None:
            await sandbox.output.discard()
            if self._results:
                await self._storage.run(self._results.remove, sandbox.id)

        self._in_order(sandbox.id, remove)

    async def written(self, sandbox_id: str) -> None:
        """Returns once what has been asked for would outlive a crash, or the volume has failed."""
        if writing := self._writing.get(sandbox_id):
            await asyncio.wait([writing], timeout=_PATIENCE_SECONDS)

    async def close(self) -> None:
        if self._writing:
            await asyncio.wait(self._writing.values(), timeout=_PATIENCE_SECONDS)

    async def restore(self, known: frozenset[str]) -> list[EndedSandbox]:
        """Returns what earlier supervisors of this name have left, in the order of their ends."""

        def read(results: Results) -> list[Record]:
            liveness, found, alive = self._storage.liveness, [], set()
            results.tidy(now := liveness.now())
            for record in results.records(now, known):
                if record.supervisor == liveness.name:
                    continue
                # One on another kernel ran before a reboot, as no two machines share a name.
                if liveness.may_be_alive_here(record.supervisor):
                    alive.add(record.supervisor)
                    continue
                found.append(record if record.info.ended else _end_as_lost(results, record))
            self.predecessors = alive
            return sorted(found, key=lambda each: each.info.ended or each.info.created)

        if not (results := self._results):
            return []
        return [self._sandbox(results, each) for each in await self._storage.run(read, results)]

    async def has_a_predecessor_ended(self) -> bool:
        is_dead = self._storage.liveness.is_surely_dead
        return await self._storage.run(lambda: any(map(is_dead, self.predecessors)))

    async def missing(self, sandbox_ids: set[str]) -> set[str]:
        """Returns those of which the volume has no record, and is not about to get one."""
        written = sandbox_ids - self._writing.keys()
        return written - await self._storage.run(self._results.ids) if self._results else set()

    async def tidy(self) -> None:
        if results := self._results:
            await self._storage.run(lambda: results.tidy(self._storage.liveness.now()))

    async def look_up(self, node: str, sandbox_id: str) -> EndedSandbox | State | None:
        """Reads any node's record. It gives only a state for a sandbox that may still be live."""

        def read() -> Record | None:
            lookups.refresh(layout.root, layout.results_of(node))
            record = results.read(sandbox_id)
            if record and not record.info.ended and liveness.is_surely_dead(record.supervisor):
                return _end_as_lost(results, record)
            return record

        layout, liveness = self._storage.layout, self._storage.liveness
        results = Results(layout, node)
        if not (record := await self._storage.run(read)):
            return None
        return self._sandbox(results, record) if record.info.ended else record.info.state

    def _sandbox(self, results: Results, record: Record) -> EndedSandbox:
        spool, run = results.spool(record.info.id), self._storage.run
        output = OutputLog.restored(spool, run, record.output_end, record.output_size)
        return EndedSandbox(record.info, output, record.request)

    def _in_order(self, sandbox_id: str, work: Callable[[], Awaitable[None]]) -> None:
        async def follow(earlier: asyncio.Task[None] | None) -> None:
            try:
                if earlier:
                    await asyncio.wait([earlier])
                await work()
            except NodeagentError as error:
                if str(error) != self._problem:
                    _log.warning("a result will not outlive a restart: %s", error)
                self._problem = str(error)
            finally:
                if self._writing[sandbox_id] is task:
                    del self._writing[sandbox_id]

        task = self._writing[sandbox_id] = aio.spawn(follow(self._writing.get(sandbox_id)))


def _end_as_lost(results: Results, record: Record) -> Record:
    """Ends the record of a sandbox that died with its supervisor. This blocks."""
    end, size = output_log.measure(results.spool(record.info.id))
    info = replace(
        record.info, state=State.ENDED, ended=datetime.now(UTC), outcome=_NODE_DIED, usage=Usage()
    )
    lost = replace(record, info=info, output_end=end, output_size=size)
    with contextlib.suppress(OSError):  # Then the next start does this again.
        results.append(lost)
    return lost
