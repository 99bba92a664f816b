"""A sandbox that gVisor has built. Whatever is done in it goes through a runsc command."""

import asyncio
import contextlib
import errno
import functools
import os
import signal
import socket
from collections.abc import Sequence
from typing import Any

import msgspec
import psutil

from nodeagent.ipc import launcher as messages
from nodeagent.ipc.launcher import STAGED_BUNDLE, Confinement, Exited, Failed
from nodeagent.linux import aio
from nodeagent.model import plan as inside
from nodeagent.model.config import NetworkStack
from nodeagent.model.errors import HostError, NodeagentError, SandboxStateError, printable
from nodeagent.supervisor.backends.jail import Jail
from nodeagent.supervisor.planning import tools
from nodeagent.supervisor.processes.launcher_link import LauncherLink, Process, StartError
from nodeagent.supervisor.sandbox.command import Command, Invocation

CONTAINER = "sandbox"
NOBODY = 65534
STATE_FLAG = f"--root={STAGED_BUNDLE}/state"
_REPORT, _LISTENER = "/proc/self/fd/4", "/proc/self/fd/5"
_EXEC = ("exec", "--process=/proc/self/fd/3", f"--internal-pid-file={_REPORT}", CONTAINER)
_SETS = ("bounding", "effective", "inheritable", "permitted", "ambient")
_FAILURES = {
    "error finding executable": (messages.STEP_EXEC, errno.ENOENT),
    "working directory": (messages.STEP_CHDIR, errno.ENOENT),
    "no such file": (messages.STEP_EXEC, errno.ENOENT),
    "permission denied": (messages.STEP_EXEC, errno.EACCES),
    "exec format error": (messages.STEP_EXEC, errno.ENOEXEC),
    "try again": (messages.STEP_FORK, errno.EAGAIN),
}


def holder_spec() -> dict[str, Any]:
    """As another user, since gVisor lets a signal from inside kill PID 1."""
    return _process_spec(tools.HOLDER, {}, "/", NOBODY)


def _signaller_spec(script: str) -> dict[str, Any]:
    """As another user, so that it starts at the cap on processes. Only root keeps a capability."""
    may_signal = dict.fromkeys(_SETS, ("CAP_KILL",))
    spec = _process_spec(tools.command("sh", "-c", script), {}, "/", 0)
    return spec | {"capabilities": may_signal}


def _process_spec(argv: Sequence[str], env: dict[str, str], cwd: str, uid: int) -> dict[str, Any]:
    return {
        "user": {"uid": uid, "gid": uid},
        "args": argv,
        "env": [f"{name}={value}" for name, value in env.items()],
        "cwd": cwd,
        "capabilities": dict.fromkeys(_SETS, ()),
        "noNewPrivileges": True,
    }


class GvisorJail(Jail):
    idle_tasks = None

    def __init__(
        self,
        launcher: LauncherLink,
        monitor: Process,
        confinement: Confinement,
        stack: NetworkStack,
    ) -> None:
        super().__init__(launcher, monitor, confinement)
        self.network_stack = stack

    def _first_process(self, echoing: int) -> int:
        """gVisor's kernel echoes for the holder, and runsc is its parent."""
        try:
            return psutil.Process(echoing).ppid()
        except psutil.Error:
            raise self._explain("") from None

    def _explain(self, said: str) -> HostError:
        return HostError(f"runsc failed: {' '.join(said.split()) or 'it was killed'}")

    async def prepare_start(self) -> None:
        """runsc takes a command's streams as it starts, so it cannot start ahead."""

    async def start(self, invocation: Invocation) -> Command:
        if invocation.cwd.rstrip("/") != inside.WORKSPACE:
            await self._require_directory(invocation.cwd)
        # The command would outlive `runsc exec`, and only a finished start gives its pid.
        starting = aio.spawn(self._start(invocation))
        try:
            return await asyncio.shield(starting)
        except asyncio.CancelledError:
            aio.spawn(_kill_once_started(starting))
            raise

    async def _start(self, invocation: Invocation) -> Command:
        size = invocation.terminal
        spec = _process_spec(invocation.argv, invocation.whole_env, invocation.cwd, inside.UID)
        spec["terminal"] = bool(size)
        request = self._visit(
            _EXEC, spec, self._confinement, terminal=size and (size.rows, size.columns)
        )
        ours, theirs = os.pipe()
        try:
            with open(theirs, "wb"), self._holder_copy() as holder:
                command = await Command.start(
                    self._launcher,
                    lambda streams: self._launcher.begin(request, [holder, theirs, *streams]),
                    bool(size),
                )
            await aio.readable(ours)
            said = os.read(ours, 4096).decode(errors="replace")
        finally:
            os.close(ours)
        if not said.isdigit():
            await command.run(None, [], command.exited)
            raise _start_error(said, invocation)
        command.send_signal = functools.partial(self._signal_group, command, int(said))
        command.exited = asyncio.ensure_future(_as_signalled(command.exited))
        return command

    async def connect(self, port: int) -> socket.socket:
        if self.network_stack is NetworkStack.HOST:
            return await super().connect(port)
        if len(self.listeners) == 1:
            raise SandboxStateError("gVisor cannot forward a port into a socket_only sandbox")
        arguments = ("port-forward", "--stream", _LISTENER, CONTAINER, f"{port}")
        process = await self._run(self._visit(arguments, {}, self._uncapped, listens=True))
        with socket.socket(fileno=process.handed_over[0]) as listener:
            listener.setblocking(False)
            if (exited := await process.wait()) and not exited.status:
                (connection := listener.accept()[0]).setblocking(False)
                return connection
        raise SandboxStateError(f"nothing in the sandbox listens on port {port}")

    async def terminate_all(self) -> None:
        with contextlib.suppress(StartError, NodeagentError):
            status = await self._sh("kill -TERM -1 && kill -CONT -1")
            while status == 0:
                status = await self._sh("kill -0 -1")
            if os.WEXITSTATUS(status) == 1:
                return
        await self._monitor.wait()  # With no word of them, they keep their grace period.

    def _signal_group(self, command: Command, pid: int, number: int) -> None:
        async def send() -> None:
            with contextlib.suppress(StartError, NodeagentError):
                if await self._sh(f"kill -{number:d} -{pid}") and number == signal.SIGKILL:
                    await self._run(
                        self._visit(("kill", f"--pid={pid}", CONTAINER, "KILL"), {}, self._uncapped)
                    )

        if not command.exited.done():
            aio.spawn(send())

    async def _require_directory(self, path: str) -> None:
        """runsc would start the command elsewhere, and say nothing."""
        spec = _process_spec(
            tools.command("sh", "-c", 'cd "$0" || exit 1', path), {}, "/", inside.UID
        )
        if os.waitstatus_to_exitcode(await self._status_of(spec)) == 1:
            raise StartError(Failed(messages.STEP_CHDIR, errno.ENOENT, path))

    async def _sh(self, script: str) -> int:
        return await self._status_of(_signaller_spec(script))

    async def _status_of(self, spec: dict[str, Any]) -> int:
        exited = await (await self._run(self._visit(_EXEC, spec, self._uncapped))).wait()
        return exited.status if exited else signal.SIGKILL

    async def _run(self, request: Any) -> Process:
        with (
            open(os.devnull, "r+b") as nothing,
            open(os.memfd_create("report"), "rb") as report,
            self._holder_copy() as holder,
        ):
            fds = [holder, report.fileno(), *[nothing.fileno()] * 3]
            return await self._launcher.start(request, fds)

    def _visit(
        self, arguments: Sequence[str], content: object, confinement: Confinement, **more: Any
    ) -> Any:
        argv = (STATE_FLAG, f"--log={_REPORT}", *arguments)
        encoded = msgspec.json.Encoder(enc_hook=str).encode(content)
        return functools.partial(
            messages.Visit, confinement=confinement, argv=argv, content=encoded, **more
        )


async def _kill_once_started(starting: asyncio.Task[Command]) -> None:
    with contextlib.suppress(StartError, NodeagentError, OSError):
        (command := await starting).signal(signal.SIGKILL)
        await command.exited  # First, as the end of its input must not reach it.
        await command.run(None, [], command.exited)


async def _as_signalled(exit: asyncio.Future[Exited | None]) -> Exited | None:
    """runsc, like a shell, gives 128+N for signal N, and so cannot tell it from that status."""
    if (exited := await asyncio.shield(exit)) and os.WIFEXITED(exited.status):
        number = os.WEXITSTATUS(exited.status) - 128
        if 0 < number <= signal.SIGRTMAX:
            return msgspec.structs.replace(exited, status=number)
    return exited


def _start_error(said: str, invocation: Invocation) -> StartError:
    for words, (step, number) in _FAILURES.items():
        if words in said:
            detail = invocation.cwd if step == messages.STEP_CHDIR else invocation.argv[0]
            return StartError(Failed(step, number, detail))
    return StartError(
        Failed(f"start a command in gVisor ({printable(said.strip())})", errno.EIO, "")
    )
