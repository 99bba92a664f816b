"""Finding, watching and forgetting the node's sandboxes."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator

from nodeagent.model.config import Retention
from nodeagent.model.errors import NotFoundError, quoted
from nodeagent.model.status import Event, Outcome, State
from nodeagent.supervisor.node.admission import Admission
from nodeagent.supervisor.node.request_ids import RequestIds
from nodeagent.supervisor.sandbox.sandbox import Sandbox

_VERDICT_BYTES = 1024
_MAX_REMEMBERED_RECORDS = 64 * 1024 * 1024
"""Bytes of commands and verdicts, over all ended sandboxes."""


class SandboxRegistry:
    """The registry holds every live sandbox, and as many ended ones as `retention` allows."""

    def __init__(
        self, admission: Admission, request_ids: RequestIds, retention: Callable[[], Retention]
    ) -> None:
        self._admission = admission
        self._request_ids = request_ids
        self._retention = retention
        self._live: dict[str, Sandbox] = {}
        self._ended: dict[str, Sandbox] = {}
        self._watchers: set[Callable[[Event], None]] = set()
        self._ended_output = self._ended_records = 0

    def live(self) -> list[Sandbox]:
        """Any thread may call this."""
        return list(self._live.values())

    def ended(self) -> list[Sandbox]:
        return list(self._ended.values())

    def find(self, sandbox_id: str) -> Sandbox:
        if not (sandbox := self._live.get(sandbox_id) or self._ended.get(sandbox_id)):
            raise NotFoundError(f"this node has no sandbox {quoted(sandbox_id)}")
        return sandbox

    def add(self, sandbox: Sandbox) -> None:
        """Takes a sandbox that has been admitted, and gives its room back once it has ended."""
        self._live[sandbox.id] = sandbox

    @contextlib.contextmanager
    def watched_by(self, watcher: Callable[[Event], None]) -> Iterator[None]:
        """Passes the events of every sandbox to `watcher` for as long as the block runs."""
        self._watchers.add(watcher)
        try:
            yield
        finally:
            self._watchers.remove(watcher)

    def publish(self, event: Event) -> None:
        if event.sandbox and event.sandbox.state is State.ENDED:
            self._retire(self._live.pop(event.id))
        for watcher in self._watchers:
            watcher(event)

    async def stop_all(self, reason: Outcome, grace: float, actor: str = "") -> None:
        sandboxes = self.live()
        for sandbox in sandboxes:
            sandbox.stop(reason, grace, actor)
        await asyncio.gather(*(sandbox.wait() for sandbox in sandboxes))

    def _retire(self, sandbox: Sandbox) -> None:
        self._admission.release(sandbox.context.plan.limits)
        self._ended[sandbox.id] = sandbox
        self._ended_output += sandbox.output.final_size
        self._ended_records += _record_size(sandbox)
        retention = self._retention()
        while len(self._ended) > 1 and (
            len(self._ended) > retention.ended
            or self._ended_output > retention.ended_output
            or self._ended_records > _MAX_REMEMBERED_RECORDS
        ):
            self._forget(self._ended.pop(next(iter(self._ended))))

    def _forget(self, sandbox: Sandbox) -> None:
        self._ended_output -= sandbox.output.final_size
        self._ended_records -= _record_size(sandbox)
        self._request_ids.forget_sandbox(sandbox.id)
        sandbox.output.discard()


def _record_size(sandbox: Sandbox) -> int:
    plan = sandbox.context.plan
    texts = sum(map(len, (*plan.command, *plan.env.values())))
    rules = len(sandbox.context.workload.spec.egress or ())
    return texts + (sandbox.egress.verdict_count + rules) * _VERDICT_BYTES
