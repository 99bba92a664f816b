"""Runs the unpacker for one job, and answers it when it asks for room."""

import asyncio
import collections
import contextlib
import json
import socket
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import IO, Any

import msgspec

from nodeagent.linux import aio
from nodeagent.linux.syscalls import CAP_DAC_READ_SEARCH, CAP_SYS_CHROOT
from nodeagent.model.errors import InvalidInputError, VolumeFullError
from nodeagent.supervisor import fair_share
from nodeagent.supervisor.processes.interpreter import python_command
from nodeagent.supervisor.storage.storage import Storage

JOBS_FOR_EACH = 4
"""So many unpackers run at a time for one account."""

Grant = Callable[[int], Awaitable[int]]
"""Takes how many bytes a job needs in all. It raises, or returns how many the job may write."""
Progress = Callable[[int, int], None]
"""Takes how many bytes of its input a job has read, and how many there are."""


class Result(msgspec.Struct):
    """This is what a job found. `image` and `lengths` come from `split`."""

    image: dict[str, Any] = {}
    lengths: dict[str, int] = {}
    size: int = 0
    root_home: str = ""
    layers: list[tuple[str, int]] = []
    """These ids and unpacked sizes come from the packer, which reports in the same way."""


class _Line(msgspec.Struct):
    """This is one line of the unpacker's output."""

    progress: tuple[int, int] | None = None
    needs: int = 0
    result: Result | None = None
    error: str = ""
    is_full: bool = False


class Unpackers:
    """This starts unpackers, of which each account has only so many at a time."""

    def __init__(self) -> None:
        self._free = collections.defaultdict[str, asyncio.Semaphore](
            lambda: asyncio.Semaphore(JOBS_FOR_EACH)
        )

    def slot(self) -> asyncio.Semaphore:
        """Hold this around `run`. Take it before anything that another account may wait for."""
        return self._free[fair_share.current_account()]

    async def run(
        self,
        storage: Storage,
        job: tuple[str, str],
        source: IO[bytes],
        directory: Path,
        *,
        grant: Grant | None = None,
        progress: Progress | None = None,
        lower: tuple[str, ...] = (),
        work: str = "",
        uid: int | None = None,
    ) -> Result:
        """Raises InvalidInputError if the source is at fault. Cancelling it kills the process."""
        argv = python_command("nodeagent.unpacker", *job)
        # Its code may lie in a home that even root needs a capability to enter. It gives both up
        # before it reads anything.
        kept = (CAP_SYS_CHROOT, CAP_DAC_READ_SEARCH)
        ours, theirs = socket.socketpair()
        with ours, theirs:
            streams = [source.fileno(), theirs.fileno()]
            async with storage.running_tool(
                argv, directory, uid, kept, streams, lower=lower, work=work
            ):
                theirs.close()
                return await converse(ours, grant, progress)


async def converse(
    line: socket.socket, grant: Grant | None, progress: Progress | None, who: str = "unpacker"
) -> Result:
    unread = bytearray()
    while True:
        await aio.readable(line.fileno())
        try:
            more = line.recv(1 << 16)
        except ConnectionError:
            more = b""
        if not more:
            raise InvalidInputError(f"the {who} ended on it", field="archive")
        unread += more
        if b"\n" not in more:
            continue
        *texts, unread = unread.split(b"\n")
        for text in texts:
            said = await fair_share.run_if(len(text) > 1 << 16, _decode, text)
            if said.result:
                return said.result
            if said.error:
                kind = VolumeFullError if said.is_full else InvalidInputError
                raise kind(said.error, field="archive")
            if said.progress and progress:
                progress(*said.progress)
            if said.needs and grant:
                granted = await grant(said.needs)
                with contextlib.suppress(ConnectionError):
                    line.send(b"%d\n" % granted)


def _decode(text: bytearray) -> _Line:
    return msgspec.convert(json.loads(text), _Line)
