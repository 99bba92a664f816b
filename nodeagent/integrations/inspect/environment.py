"""One sample's sandbox, with the results and the errors that Inspect's tools expect."""

import contextlib
import errno
import os
import shlex
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import Literal, overload

import anyio
from inspect_ai.util import (
    ExecResult,
    OutputLimitExceededError,
    SandboxConnection,
    SandboxEnvironmentLimits,
    SandboxTimeoutError,
    SandboxUnavailableError,
    SandboxUserUnsupportedError,
)

from nodeagent import AsyncSandbox
from nodeagent.integrations.inspect.provider import NodeagentProvider
from nodeagent.model.errors import (
    FileAccessError,
    InvalidInputError,
    NodeagentError,
    quoted,
)
from nodeagent.model.plan import Plan
from nodeagent.model.status import Outcome, Output, Reason, State, Stream

_FILE_CALLS_AT_ONCE = 64
"""A node refuses those past its own limit, so the others wait here."""
_OF_THE_COMMAND = (Reason.EXITED, Reason.SIGNALED)
_WORTH_TELLING = (Reason.OUT_OF_MEMORY, Reason.DISK_FULL, Reason.FAILED_TO_START)
_OVER = (State.STOPPING, State.ENDED)


class NodeagentEnvironment(NodeagentProvider):
    """This is a sample's sandbox. Its `sandbox` is the client's handle, for all other calls."""

    def __init__(self, sandbox: AsyncSandbox, addresses: Sequence[str], plan: Plan) -> None:
        super().__init__()
        self.sandbox = sandbox
        self._addresses = addresses
        ordinary = (plan.user_name or "agent", "1000")
        self._user = ("root", "0") if plan.isolation.root_inside else ordinary
        self._file_calls = anyio.Semaphore(_FILE_CALLS_AT_ONCE)

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        """Nothing is retried, and no local process is throttled, so the last two do not apply."""
        self._require_user(user)
        _require_no_nul(*cmd, cwd or "", *(env or {}).values())
        output = {Stream.STDOUT: bytearray(), Stream.STDERR: bytearray()}
        with _as_inspect_errors():
            events = self.sandbox.stream(
                cmd, stdin=input or b"", env=env, cwd=cwd, timeout=timeout or None
            )
            async with contextlib.aclosing(events):
                async for event in events:
                    if isinstance(event, Output) and event.stream in output:
                        output[event.stream] += event.data
                        _require_within_limit(output, event.stream)
            assert isinstance(event, Outcome)
            return await self._result(cmd, event, *map(_text, output.values()))

    async def write_file(
        self, file: str, contents: str | bytes, *, user: str | None = None
    ) -> None:
        async with self._file_call(file, user):
            await self.sandbox.files.write(file, contents)

    @overload
    async def read_file(
        self, file: str, text: Literal[True] = True, *, user: str | None = None
    ) -> str: ...

    @overload
    async def read_file(
        self, file: str, text: Literal[False], *, user: str | None = None
    ) -> bytes: ...

    async def read_file(
        self, file: str, text: bool = True, *, user: str | None = None
    ) -> str | bytes:
        content, limits = bytearray(), SandboxEnvironmentLimits
        async with (
            self._file_call(file, user),
            contextlib.aclosing(self.sandbox.files.stream(file)) as pieces,
        ):
            async for piece in pieces:
                content += piece
                if len(content) > limits.MAX_READ_FILE_SIZE:
                    raise OutputLimitExceededError(limits.MAX_READ_FILE_SIZE_STR, None)
        return content.decode() if text else bytes(content)

    async def connection(self, *, user: str | None = None) -> SandboxConnection:
        self._require_user(user)
        try:
            info = await self.sandbox.info()
        except NodeagentError as error:
            raise ConnectionError(str(error)) from error
        if info.state in _OVER:
            raise ConnectionError(f"sandbox {info.id} has ended")
        node = ["nodeagent", "--address", ",".join(self._addresses)]
        command = shlex.join([*node, "exec", "-it", info.id, "--", "bash"])
        return SandboxConnection(type="nodeagent", command=command, container=info.id)

    def default_polling_interval(self) -> float:
        return 0.2

    async def _result(
        self, cmd: list[str], outcome: Outcome, stdout: str, stderr: str
    ) -> ExecResult[str]:
        # A command has the same reason if it is the whole sandbox that has run out of time.
        if outcome.reason is Reason.TIMEOUT and (await self.sandbox.info()).state not in _OVER:
            message = f"the command {outcome.message}"
            raise SandboxTimeoutError(message, stdout + stderr or None, reason="command")
        denied = os.strerror(errno.EACCES)
        if outcome.reason is Reason.FAILED_TO_START and outcome.message.endswith(denied):
            raise PermissionError(errno.EACCES, outcome.message, cmd[0])
        if outcome.reason in _WORTH_TELLING:
            gap = "\n" if stderr and not stderr.endswith("\n") else ""
            stderr += f"{gap}nodeagent: {outcome.message}\n"
        elif outcome.reason not in _OF_THE_COMMAND:
            why = outcome.message or outcome.reason.value
            raise SandboxUnavailableError(f"the sandbox ended during the command: {why}")
        return ExecResult(outcome.exit_code == 0, outcome.exit_code, stdout, stderr)

    @contextlib.asynccontextmanager
    async def _file_call(self, file: str, user: str | None) -> AsyncIterator[None]:
        self._require_user(user)
        _require_no_nul(file)
        if not file:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), file)
        async with self._file_calls:
            with _as_inspect_errors(file):
                yield

    def _require_user(self, user: str | None) -> None:
        """As in Docker, a user may come with a group, after a colon."""
        if user is not None and not all(part in self._user for part in user.split(":", 1)):
            raise SandboxUserUnsupportedError(
                f"a nodeagent sandbox has one user, and this one's is {self._user[0]}, not "
                f"{quoted(user)}; a spec with an `image` may ask for `user: root`"
            )


@contextlib.contextmanager
def _as_inspect_errors(file: str = "") -> Iterator[None]:
    try:
        yield
    except InvalidInputError as error:
        raise ValueError(str(error)) from error
    except NodeagentError as error:
        if not (number := getattr(errno, error.metadata.get("errno", ""), None)):
            raise SandboxUnavailableError(str(error)) from error
        # Inspect tells the model of three kinds of error. Any other one fails the sample.
        if isinstance(error, FileAccessError):
            raise PermissionError(number, os.strerror(number), file) from error
        if number == errno.ENOTDIR:
            raise FileNotFoundError(number, os.strerror(number), file) from error
        raise OSError(number, error.message, file) from error


def _require_no_nul(*texts: object) -> None:
    """Inspect knows these words from `subprocess`, and lets the model try again."""
    if any("\0" in text for text in texts if isinstance(text, str)):
        raise ValueError("embedded null byte")


def _require_within_limit(output: dict[Stream, bytearray], grown: Stream) -> None:
    limit = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE
    if len(output[grown]) > limit:
        kept = "".join(_text(each[:limit]) for each in output.values())
        raise OutputLimitExceededError(SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE_STR, kept)


def _text(output: bytearray) -> str:
    return output.decode(errors="replace")
