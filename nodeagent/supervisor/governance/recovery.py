"""Finishes what dead supervisors have left undone: their rows, and their partial files."""

import asyncio
import contextlib
import functools
import json
import logging
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path

from nodeagent.linux import aio
from nodeagent.model.errors import NodeagentError
from nodeagent.model.governance import EVENT_PREFIX, EVENTS, AuditFilter
from nodeagent.model.status import EXIT_FAILED, Reason
from nodeagent.supervisor.audit import upkeep
from nodeagent.supervisor.audit.chain import Row, head_of, timestamp
from nodeagent.supervisor.audit.intents import Intent, Intents, new_id
from nodeagent.supervisor.audit.matching import Matcher
from nodeagent.supervisor.audit.reading import Reader, list_chains
from nodeagent.supervisor.audit.trail import Trail
from nodeagent.supervisor.governance.policy_check import PolicyCheck
from nodeagent.supervisor.storage.storage import Storage
from nodeagent.supervisor.volume import partials, writes
from nodeagent.supervisor.volume_steps import results_of, step, to_the_end

_log = logging.getLogger(__name__)

ACTOR = "recovery"
_LOST = {"reason": Reason.NODE_LOST.value, "exit_code": EXIT_FAILED, "message": "its node died"}
_NEVER_STORED = "its node died before the change was stored"
_CLOCK_SKEW = timedelta(hours=1)
_BATCH_BYTES = 128 * 1024
_OWN_SEARCHES = 3
"""A node's first searches for dead supervisors wait for no turn, since no other machine can tell at
once that its predecessor has died."""
_PATIENCE_SECONDS = 1
"""On a large volume a search goes on in the background after this, so that the node can start."""


class Recovery:
    """Recovery runs when a node starts, and then now and again, for the volume's other nodes."""

    def __init__(self, storage: Storage, trail: Trail, *, sweeps_first: bool) -> None:
        """Partial files are looked for after each death.

        With `sweeps_first` that is also done at once, and so is a check of the policies.
        """
        self._storage = storage
        self._searches = 0
        self._policies = storage.policies
        self._must_check = sweeps_first
        self._layout = storage.layout
        self._liveness = storage.liveness
        self._trail = trail
        self._intents = Intents(storage.layout, storage.liveness)
        self._taken: list[Intent] = []
        """Intents that are ours now, and that the trail on disk does not yet account for."""
        self._must_sweep = sweeps_first
        self._sweeping: asyncio.Task[None] | None = None
        self._checking: asyncio.Task[None] | None = None
        self._doubtful: list[Path] = []
        """Partial files whose supervisors were not known to be dead."""

    async def run(self) -> None:
        async for intent in results_of(self._intents.take_over()):
            self._taken += [intent] * (intent.event in EVENTS)  # A newer node's is left for one.
            self._must_sweep = True
        try:
            await self._reconcile_taken()
            self._searches += 1
            if self._searches <= _OWN_SEARCHES:
                await self._close_dead_chains()
            else:
                await self._storage.sweep_in_turn("chains", self._close_dead_chains)
            if self._must_check:
                self._must_check = False
                await self._check_for_a_while()
        finally:
            await self._sweep_for_a_while()

    async def close(self) -> None:
        await aio.cancel(*filter(None, (self._sweeping, self._checking)))

    async def _close_dead_chains(self) -> None:
        async for orphans in results_of(upkeep.orphans(self._layout.audit, self._liveness)):
            self._must_sweep = True
            await self._close(orphans)

    async def _close(self, orphans: upkeep.Orphans) -> None:
        """Closing the chain makes the teardowns this node's to write, so that is a change too."""
        id_, agents = new_id(), orphans.agents.items()
        rows = [{"actor": ACTOR, "sandbox": each, "agent": agent} | _LOST for each, agent in agents]
        if rows:
            store = functools.partial(self._intents.store, durable=True)
            self._taken.append(await step(store, id_, "teardown", rows, orphans.closed, id_))
        await step(_create_unless_there, orphans.closed, id_)
        await self._reconcile_taken()

    async def _reconcile_taken(self) -> None:
        while self._taken:
            await self._trail.synced()  # So that the rows of an earlier attempt are found.
            await self._reconcile(self._taken[0])
            await self._trail.synced()
            await step(self._intents.remove, self._taken[0].id)
            del self._taken[0]

    async def _reconcile(self, intent: Intent) -> None:
        was_made = await step(intent.was_carried_out, self._layout)
        found = await to_the_end(_rows_of(intent, self._layout.audit))
        written = {row["sandbox"]: row for row in found if "voids" not in row}
        voided = {row["sandbox"] for row in found if "voids" in row}
        for fields in intent.rows:
            sandbox = fields.get("sandbox", "")
            if (row := written.get(sandbox)) and not was_made and sandbox not in voided:
                self._trail.record(
                    "fail",
                    actor=ACTOR,
                    sandbox=sandbox,
                    agent=row["agent"],
                    voids={"event": EVENT_PREFIX + intent.event, "time": row["time"]},
                    reason=_NEVER_STORED,
                    change=intent.id,
                )
            elif was_made and not row:
                late = {"change": intent.id, "recovered": timestamp(intent.time)}
                self._trail.record(intent.event, **fields, **late)

    async def _check_for_a_while(self) -> None:
        if await step(self._is_alone):
            check = PolicyCheck(self._layout, self._policies, await step(self._liveness.now))
            self._checking = aio.spawn(self._check(check))
            await asyncio.wait([self._checking], timeout=_PATIENCE_SECONDS)

    async def _check(self, check: PolicyCheck) -> None:
        try:
            async for event, fields in results_of(check.corrections()):
                row: Row = {"actor": ACTOR, "reason": _NEVER_STORED} | fields
                await self._trail.record(event, **row).synced()
            await step(check.finish)
        except NodeagentError as error:
            _log.warning("cannot compare the policies with the audit trail: %s", error)

    async def _sweep_for_a_while(self) -> None:
        if self._sweeping and not self._sweeping.done():
            return
        if self._must_sweep or self._doubtful:
            self._sweeping = aio.spawn(self._sweep())
            await asyncio.wait([self._sweeping], timeout=_PATIENCE_SECONDS)

    async def _sweep(self) -> None:
        async def find_all() -> None:
            self._doubtful = await to_the_end(partials.find(self._layout))

        is_whole, self._must_sweep = self._must_sweep, False
        try:
            if is_whole and not await self._storage.sweep_in_turn("partials", find_all):
                self._must_sweep = True
            self._doubtful = await to_the_end(self._remove_those_left(self._doubtful))
        except NodeagentError as error:
            self._must_sweep |= is_whole
            _log.warning("cannot remove partial files: %s", error)

    def _remove_those_left(self, found: list[Path]) -> Iterator[Path | None]:
        """Yields those that stay."""
        is_alone = bool(found) and self._is_alone()
        for path in found:
            yield None if partials.remove_if_left(path, self._liveness, is_alone=is_alone) else path

    def _is_alone(self) -> bool:
        """A lock may not show on another machine, and a node that is idle may have no chain."""
        heads = (
            head_of(self._layout.audit, each) for each in upkeep.open_chains(self._layout.audit)
        )
        others = (head for head in heads if head and head.presence != self._liveness.name)
        return not any(others) and self._liveness.is_alone()


def _create_unless_there(path: Path, text: str) -> None:
    with contextlib.suppress(FileExistsError):  # Another node was first.
        writes.create(path, text.encode())


def _rows_of(intent: Intent, directory: Path) -> Iterator[Row | None]:
    """Yields the rows that any supervisor has written about the change."""
    wanted = AuditFilter(since=intent.time - _CLOCK_SKEW)
    reader = Reader(directory, Matcher(wanted, containing=intent.id))
    reader.extend_to(list_chains(directory))
    while reader.has_more:
        rows = map(json.loads, reader.read(_BATCH_BYTES))
        yield from (row for row in rows if row.get("change") == intent.id)
        yield None
