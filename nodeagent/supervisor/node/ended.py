"""What is left of a sandbox once it has ended."""

from collections.abc import Awaitable, Callable
from datetime import datetime

from msgspec.structs import replace

from nodeagent.model.status import Outcome, SandboxInfo, Usage
from nodeagent.supervisor.sandbox.commands.output_log import OutputLog
from nodeagent.supervisor.sandbox.sandbox import Sandbox

_VERDICT_BYTES, _WORD_BYTES = 1024, 64


class EndedSandbox:
    """This answers as an ended `Sandbox` does, but holds no more than the result."""

    has_ended = True

    def __init__(
        self,
        info: SandboxInfo,
        output: OutputLog,
        request: tuple[str, str] | None,
        taken_down: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        self.id = info.id
        self.summary = replace(info, egress=[])
        self.output = output
        self.request = request
        self.taken_down = taken_down
        """Until the empty sandbox has left the host, this waits for that."""
        words = sum(map(len, info.command)) + len(info.command) * _WORD_BYTES
        self.record_size = words + len(info.egress) * _VERDICT_BYTES
        """About how much memory its command and verdicts take."""
        self._info = info

    def set_awake_deadline(self, deadline: datetime | None) -> None:
        """Any node of the volume may have changed that of a hibernated sandbox."""
        self.summary = replace(self.summary, awake_deadline=deadline)
        self._info = replace(self._info, awake_deadline=deadline)

    async def ended(self) -> None:
        pass

    async def wait(self) -> None:
        if self.taken_down:
            await self.taken_down()

    def usage(self) -> Usage:
        return self._info.usage or Usage()

    async def describe(self) -> SandboxInfo:
        return self._info

    def stop(self, reason: Outcome, grace: float = 0, actor: str = "") -> None:
        pass


AnySandbox = Sandbox | EndedSandbox
