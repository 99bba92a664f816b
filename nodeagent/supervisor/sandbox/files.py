"""Copies files in and out by running small scripts inside the sandbox, as its user.

So no privileged process ever follows a path that the sandbox could have written.
"""

import asyncio
import contextlib
import re
import signal
from collections.abc import AsyncGenerator, AsyncIterator
from dataclasses import dataclass, replace

from nodeagent.ipc.launcher import SYSTEM_PATH
from nodeagent.linux import aio
from nodeagent.model.errors import NodeagentError, NotFoundError, SandboxStateError, quoted
from nodeagent.model.status import EXIT_NOT_FOUND, Output, Stream
from nodeagent.supervisor.sandbox.command import Invocation
from nodeagent.supervisor.sandbox.commands import Execution
from nodeagent.supervisor.sandbox.event_queue import EventQueue
from nodeagent.supervisor.sandbox.sandbox import Sandbox

_MISSING = 44
_MAX_ERROR, _MAX_PATH = 400, 4096
_SECONDS_AFTER_EACH_SIGTERM = (0.25, 1, 8)
_ENV = {"PATH": SYSTEM_PATH, "LC_ALL": "C", "TAR_OPTIONS": ""}

# It waits for a first line, since a start that is given up ends in SIGKILL, and no trap runs.
_PLACE = """
set -e
read -r _
path=$1
case $path in */) mkdir -p -- "$path" ;; esac
if [ -n "$2" ] && [ -d "$path" ]; then path=$path/$2; fi
"""
_PUT_DIRECTORY = """
mkdir -p -- "$path"
exec tar -x -f - -C "$path" --no-same-owner --no-overwrite-dir
"""
_PUT_FILE = """
if [ -d "$path" ]; then echo 'it is a directory' >&2; exit 1; fi
directory=$(dirname -- "$path")
mkdir -p -- "$directory"
partial=$directory/.upload.$$
trap 'trap "" TERM; exit 1' TERM
trap 'trap "" TERM; rm -f -- "$partial"' EXIT
(set -C; exec cat >"$partial")
chmod "$3" -- "$partial"
mv -fT -- "$partial" "$path"
"""
_GET = f"""
if [ -d "$1" ]; then
    stat -L -c 'd %a' -- "$1" && exec tar -c -f - --hard-dereference -C "$1" .
elif [ -f "$1" ]; then
    stat -L -c 'f %a' -- "$1" && exec cat -- "$1"
elif [ -e "$1" ]; then
    echo 'it is neither a file nor a directory' >&2
else
    exit {_MISSING}
fi
exit 1
"""


@dataclass(frozen=True)
class Target:
    path: str
    name: str = ""
    directory: bool = False
    mode: int = 0o644


@dataclass(frozen=True)
class Piece:
    data: bytes
    directory: bool
    mode: int


async def upload(sandbox: Sandbox, target: Target, data: AsyncIterator[bytes], actor: str) -> None:
    """If `data` raises, the script is ended before it can take the cut for the end."""
    cut: list[NodeagentError] = []

    async def guarded() -> AsyncIterator[bytes]:
        yield b"\n"
        try:
            async for chunk in data:
                yield chunk
        except NodeagentError as error:
            cut.append(error)
            _end(execution)
            raise

    script = _PLACE + (_PUT_DIRECTORY if target.directory else _PUT_FILE)
    invocation = _script(script, target.path, target.name, f"{target.mode:o}")
    invocation = replace(invocation, actor=actor, purpose={"upload": target.path[:_MAX_PATH]})
    execution = await sandbox.exec(invocation, guarded(), EventQueue())
    try:
        async for _ in _output(execution, f"cannot write {quoted(target.path)}"):
            pass
    finally:
        if cut:
            raise cut[0]


async def download(sandbox: Sandbox, path: str, actor: str) -> AsyncGenerator[Piece]:
    invocation = replace(_script(_GET, path), actor=actor, purpose={"download": path[:_MAX_PATH]})
    execution = await sandbox.exec(invocation, None, EventQueue())
    first_line: bytes | None = b""
    async with contextlib.aclosing(_output(execution, f"cannot read {quoted(path)}")) as output:
        async for chunk in output:
            data = chunk
            if first_line is not None:
                first_line, newline, data = (first_line + chunk).partition(b"\n")
                if not newline and len(first_line) < len(b"d 7777"):
                    continue
                if not (header := re.fullmatch(rb"([df]) ([0-7]{1,4})", first_line)):
                    raise SandboxStateError(f"cannot read {quoted(path)}: it was tampered with")
                directory, mode, first_line = header[1] == b"d", int(header[2], 8) & 0o777, None
            yield Piece(data, directory, mode)


def _script(script: str, path: str, *arguments: str) -> Invocation:
    anchored = path if path.startswith("/") else f"./{path}"
    return Invocation(("/bin/sh", "-c", script, "sh", anchored, *arguments), _ENV)


def _end(execution: Execution) -> None:
    """SIGTERM lets the script clean up, but a child that the shell is just forking misses it."""

    async def insist() -> None:
        for seconds in _SECONDS_AFTER_EACH_SIGTERM:
            execution.abandon(signal.SIGTERM)
            if (await asyncio.wait([execution.outcome], timeout=seconds))[0]:
                return
        execution.abandon(signal.SIGKILL)

    aio.spawn(insist())


async def _output(execution: Execution, failure: str) -> AsyncGenerator[bytes]:
    complaint = b""
    try:
        async for event in execution.feed:
            if isinstance(event, Output) and event.stream is Stream.STDOUT:
                yield event.data
            elif isinstance(event, Output):
                complaint = (complaint + event.data)[:_MAX_ERROR]
    finally:
        _end(execution)
    outcome = await asyncio.shield(execution.outcome)
    if outcome.exit_code == _MISSING:
        raise NotFoundError(f"{failure}: no such file or directory in the sandbox")
    if outcome.exit_code == EXIT_NOT_FOUND:
        raise SandboxStateError(f"{failure}: a copy needs sh, coreutils and tar in the image")
    if outcome.exit_code or outcome.message:
        line = complaint.decode(errors="replace").partition("\n")[0] or outcome.message
        # tar says which file. Any other name is one of the script's own.
        words = line if line.startswith("tar: ") else line.rpartition(": ")[2]
        printable = "".join(char if char.isprintable() else "?" for char in words)
        raise SandboxStateError(f"{failure}: {printable}")
