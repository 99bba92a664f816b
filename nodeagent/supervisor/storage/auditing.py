"""Makes a change to the volume and its audit row agree, wherever the supervisor is killed."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

from nodeagent.linux import aio
from nodeagent.model.errors import AuditError, NodeagentError
from nodeagent.supervisor.audit.chain import Row
from nodeagent.supervisor.audit.intents import Intents, new_id
from nodeagent.supervisor.audit.trail import Receipt, Trail
from nodeagent.supervisor.storage.storage import Storage

_URGENT_SECONDS = 0.02
_RETRY_SECONDS = 1


class Change:
    """A change is one block of `audited`. Its row is written at most once."""

    def __init__(self, trail: Trail, event: str, fields: Row) -> None:
        self._trail = trail
        self._event = event
        self._fields = fields
        self.receipt: Receipt | None = None

    def record(self) -> Receipt:
        """Records the row now. It stands, whatever happens in the rest of the block."""
        self.receipt = self.receipt or self._trail.record(self._event, **self._fields)
        return self.receipt

    @contextlib.asynccontextmanager
    async def once_recorded(self) -> AsyncIterator[None]:
        """Runs the block only once the row is on disk. If either fails, a `fail` row voids it."""
        receipt = self.record()
        try:
            await receipt.synced()
            yield
        except NodeagentError as error:
            receipt.void(error, change=self._fields["change"])
            raise


@contextlib.asynccontextmanager
async def audited(
    storage: Storage,
    trail: Trail,
    event: str,
    path: Path,
    /,
    *,
    mark: str = "",
    is_urgent: bool = False,
    **fields: Any,
) -> AsyncIterator[Change]:
    """Runs a block that creates, replaces or removes `path`, and records that it did.

    Unless the block has recorded the row itself, that is done when it ends without an error. If a
    rival could create it too, `mark` is text that only this change puts near its start.
    The block runs even if the volume is full, and an urgent one even if the volume does not
    answer. Shield it from the caller's cancellation.
    """
    intents, id_ = Intents(storage.layout, storage.liveness), new_id()
    run = storage.run_urgent if is_urgent else storage.run

    async def store() -> None:
        with contextlib.suppress(NodeagentError):
            await run(intents.store, id_, event, [fields], path, mark, durable=not is_urgent)

    async def remove() -> None:
        await trail.synced()
        await storing
        await run(intents.remove, id_)

    async def remove_when_possible() -> None:
        while True:
            await asyncio.sleep(_RETRY_SECONDS)
            with contextlib.suppress(NodeagentError):
                return await remove()

    async def finish() -> None:
        try:
            await remove()
        except AuditError:
            aio.spawn(remove_when_possible())
        except NodeagentError:  # It could not have been stored either.
            return

    storing = aio.spawn(store())
    await asyncio.wait([storing], timeout=_URGENT_SECONDS if is_urgent else None)
    change = Change(trail, event, fields | {"change": id_})
    try:
        yield change
    except NodeagentError:
        await finish()
        raise
    change.record()
    await finish()
