"""Takes rows on the event loop, and has a thread of its own write them in order."""

import asyncio
import contextlib
import functools
import logging
import threading
import time
import weakref
from collections import deque
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from datetime import UTC, datetime

from nodeagent.model.config import Audit
from nodeagent.model.errors import AuditError, NodeagentError
from nodeagent.model.governance import EVENT_PREFIX, EVENTS
from nodeagent.supervisor import fair_share
from nodeagent.supervisor.audit.backlog import Backlog
from nodeagent.supervisor.audit.chain import Chain, Row, timestamp
from nodeagent.supervisor.audit.cutting import bounded
from nodeagent.supervisor.audit.heads import HeadWriter
from nodeagent.supervisor.audit.printing import Printer
from nodeagent.supervisor.audit.team_quotas import AuditQuotas

_log = logging.getLogger(__name__)

_HEAD_SECONDS, _HEARTBEAT_SECONDS = 1, 60
_PATIENCE_SECONDS = 10
_LINK_BYTES = 200
"""This is about what the chain adds to each row."""
_TOO_MANY = "this caller's team has reached the limit on rows that wait to be written"


@dataclass
class _Batch:
    """A batch is the rows that the writer takes at one time, and how writing them went."""

    rows: list[Row] = field(default_factory=list)
    written: Future[str] = field(default_factory=Future)
    """Like `synced`, this gives the reason for a failure, or an empty string."""
    synced: Future[str] = field(default_factory=Future)


class Receipt:
    """A receipt lets whoever recorded a row wait until it has been written, or is on disk."""

    def __init__(
        self, batch: _Batch | None = None, void: Callable[..., object] = lambda **_: None
    ) -> None:
        self._batch = batch
        self._void = void

    @contextlib.asynccontextmanager
    async def before(self, *, synced: bool = False) -> AsyncIterator[None]:
        """Runs the block only once the row is stored. If it fails, a `fail` row voids the first."""
        try:
            await (self.synced() if synced else self.written())
            yield
        except NodeagentError as error:
            self.void(error)
            raise

    def void(self, error: NodeagentError, **fields: object) -> None:
        """Records a `fail` row, which says that what this row announced did not happen."""
        self._void(reason=str(error), **fields)

    async def written(self) -> None:
        """Returns once the row would outlive a crash of this process, or raises AuditError."""
        if self._batch:
            await self._wait(self._batch.written)

    async def synced(self) -> None:
        """Returns once the row would outlive a power cut, or raises AuditError."""
        if self._batch:
            await self._wait(self._batch.synced)

    async def attempted(self) -> None:
        """Is `written` for what must go ahead in any case. The row is kept, and tried again."""
        with contextlib.suppress(AuditError):
            await self.written()

    async def _wait(self, step: Future[str]) -> None:
        if not step.done():
            # Every launch and exec waits here, and `wrap_future` would take one more loop turn.
            loop, over = asyncio.get_running_loop(), asyncio.Event()
            step.add_done_callback(lambda _: loop.call_soon_threadsafe(over.set))
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_PATIENCE_SECONDS):
                    await over.wait()
        if problem := step.result() if step.done() else "the volume does not answer":
            raise AuditError(f"the audit trail cannot be written: {problem}")


class Trail:
    """The trail takes rows without blocking, and keeps those that cannot yet be written.

    With no chain it records nothing, which is for the node's own trial launch.
    """

    def __init__(
        self,
        chain: Chain | None,
        node: str,
        settings: Callable[[], Audit],
        quotas: AuditQuotas | None = None,
    ) -> None:
        self._settings = settings
        self._quotas = quotas
        self._recorded_errors = weakref.WeakSet[NodeagentError]()
        self.problem = ""
        self._chain = chain
        self._node = node
        self._batch = _Batch()
        self._unwritten: deque[Row] = deque()
        self._backlog = Backlog()
        self._lock = threading.Lock()
        self._wake = threading.Event()
        self._closing = False
        self._printer: Printer | None = None
        heads = chain and HeadWriter(chain)
        self._writer = threading.Thread(
            target=self._write_forever, args=[chain, heads], daemon=True
        )
        if chain:
            self._writer.start()

    def record(
        self,
        event: str,
        *,
        actor: str,
        sandbox: str = "",
        agent: str = "",
        account: str = "",
        **fields: object,
    ) -> Receipt:
        """Queues a row, under `account` or else the current one. Too large a field is cut."""
        assert event in EVENTS
        if not self._chain:
            return Receipt()
        row, size = bounded(self._row(event, actor, sandbox, agent) | fields)
        who = {"actor": actor, "sandbox": sandbox, "agent": agent}
        voids = {"event": row["event"], "time": row["time"]}
        with self._lock:
            self._wake.set()
            if not self._backlog.admit(account or fair_share.current_account(), size):
                return Receipt(_failed_batch(self.problem or _TOO_MANY))
            self._batch.rows.append(row)
            if self._quotas and event != "refuse":  # An outsider can cause those.
                self._quotas.charge(agent, size + _LINK_BYTES)
            return Receipt(self._batch, functools.partial(self.record, "fail", **who, voids=voids))

    def mark_recorded(self, error: NodeagentError) -> None:
        """Notes that the error has a row of its own, so that it gets no `refuse` row as well."""
        self._recorded_errors.add(error)

    def has_recorded(self, error: NodeagentError) -> bool:
        return error in self._recorded_errors

    async def require_writable(self) -> None:
        """Raises AuditError if the last write failed and a new attempt fails too."""
        if self.problem:
            await self._next_batch().synced()

    async def caught_up(self) -> None:
        """Returns once every row so far has been written, or has failed to be."""
        await self._next_batch().attempted()

    async def synced(self) -> None:
        """Returns once every row so far is on disk, or raises AuditError."""
        await self._next_batch().synced()

    def _next_batch(self) -> Receipt:
        with self._lock:
            self._wake.set()
            return Receipt(self._batch if self._chain else None)

    async def close(self) -> None:
        self._closing = True
        self._wake.set()
        if self._chain:
            await asyncio.to_thread(self._writer.join, _PATIENCE_SECONDS)
        if self._printer:
            await self._printer.finish()

    def _row(self, event: str, actor: str, sandbox: str = "", agent: str = "") -> Row:
        when = timestamp(datetime.now(UTC))
        who = {"sandbox": sandbox, "agent": agent, "actor": actor, "node": self._node}
        return {"time": when, "event": EVENT_PREFIX + event, **who}

    def _write_forever(self, chain: Chain, heads: HeadWriter) -> None:
        noted_at, has_news, is_last = 0.0, False, False
        while not is_last:
            self._wake.wait(_HEAD_SECONDS if has_news or self.problem else _HEARTBEAT_SECONDS)
            with self._lock:
                self._wake.clear()
                batch, self._batch, is_last = self._batch, _Batch(), self._closing
                self._unwritten += batch.rows
                for account, count in (
                    {} if self.problem else self._backlog.take_dropped()
                ).items():
                    gap = {"count": count, "account": account}
                    self._unwritten.append(self._row("audit.gap", "") | gap)
                    self._backlog.add("", 0)
            has_news = has_news or bool(self._unwritten)
            self._write(chain, batch)
            if not (is_last or self.problem) and time.monotonic() - noted_at >= _HEAD_SECONDS:
                noted_at, has_news = time.monotonic(), False
                heads.note()
        heads.close()
        if not self.problem:
            with contextlib.suppress(OSError):
                chain.close()

    def _write(self, chain: Chain, batch: _Batch) -> None:
        problem, settings, waiting = "", self._settings(), len(self._unwritten)
        try:
            for line in chain.write(self._unwritten, settings.rotate):
                if settings.stdout:
                    self._printer = self._printer or Printer()
                    self._printer.add(line)
            batch.written.set_result("")
            chain.sync()
        except OSError as error:
            problem = error.strerror or str(error)
        with self._lock:
            self._backlog.release(waiting - len(self._unwritten))
        if problem != self.problem:
            words = f"cannot be written: {problem}" if problem else "can be written again"
            _log.log(logging.ERROR if problem else logging.INFO, "the audit trail %s", words)
        self.problem = problem
        for step in (batch.written, batch.synced):
            if not step.done():
                step.set_result(problem)


def _failed_batch(problem: str) -> _Batch:
    batch = _Batch()
    batch.written.set_result(problem)
    batch.synced.set_result(problem)
    return batch
