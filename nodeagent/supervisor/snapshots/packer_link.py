"""Runs the packer for one job, and hands it the trees that it is to read."""

import asyncio
import collections
import contextlib
import json
import os
import socket
from collections.abc import AsyncGenerator, Callable, Iterable, Sequence
from pathlib import Path

from nodeagent.ipc.launcher import Layers
from nodeagent.ipc.packer import TreeRequest
from nodeagent.linux import aio, channel
from nodeagent.linux.syscalls import CAP_DAC_READ_SEARCH, CAP_SYS_ADMIN
from nodeagent.model.errors import FileError, InvalidInputError, VolumeFullError
from nodeagent.supervisor import fair_share
from nodeagent.supervisor.images.unpacker_link import JOBS_FOR_EACH, Grant, converse
from nodeagent.supervisor.processes.interpreter import python_command
from nodeagent.supervisor.storage.storage import Storage

_CHUNK = 64 * 1024

Request = tuple[TreeRequest, Sequence[int]]
"""This is a tree with its descriptors: its directory, its output, and its upper layers."""
Requests = AsyncGenerator[Request]


class Packers:
    """This starts packers, of which each account has only so many at a time."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._free = collections.defaultdict[tuple[str, str], asyncio.Semaphore](
            lambda: asyncio.Semaphore(JOBS_FOR_EACH)
        )

    def slot(self, kind: str = "layer") -> asyncio.Semaphore:
        """Hold this around `run`. Streams have their own, so a slow reader delays no snapshot."""
        return self._free[fair_share.current_account(), kind]

    async def run(
        self,
        job: str,
        uid: int | None,
        requests: Requests,
        *,
        views: tuple[Layers, ...] = (),
        grant: Grant | None = None,
        reads_overlays: bool = False,
    ) -> list[tuple[str, int]]:
        """Returns the id and the unpacked size of each layer that it makes. Cancelling kills it."""
        is_trusted = reads_overlays and os.geteuid() == 0
        argv = python_command("nodeagent.packer", job, "trusted" if is_trusted else "user")
        kept = (CAP_DAC_READ_SEARCH, CAP_SYS_ADMIN) if is_trusted else (CAP_DAC_READ_SEARCH,)
        (sender, its_requests), (reports, its_reports) = channel.socket_pair(), socket.socketpair()
        with sender, its_requests, reports, its_reports:
            streams = [its_requests.fileno(), its_reports.fileno()]
            async with self._storage.running_tool(argv, Path("/"), uid, kept, streams, views=views):
                its_requests.close()
                its_reports.close()
                sending = aio.spawn(_send_all(sender, requests))
                try:
                    layers = (await converse(reports, grant, None, "packer")).layers
                    await sending  # If that failed, the packer has not had every tree.
                except InvalidInputError as error:
                    raise FileError(f"the files cannot be read: {error.message}") from None
                except VolumeFullError as error:
                    if error.field:  # It comes from the packer, and not from `grant`.
                        error.message, error.field = "the volume is full; free some space", ""
                    raise
                finally:
                    await aio.seen_through(aio.cancel(sending))
        return layers

    async def stream(
        self,
        job: str,
        uid: int | None,
        requests_to: Callable[[int], Requests],
        *,
        views: tuple[Layers, ...] = (),
        reads_overlays: bool = False,
    ) -> AsyncGenerator[bytes]:
        """Is `run` for a job whose output is read as it comes. `requests_to` is given a pipe."""
        async with self.slot("stream"):
            with contextlib.ExitStack() as ours, contextlib.ExitStack() as theirs:
                output, its_output = channel.pipe(ours, theirs)
                requests = requests_to(its_output)
                running = aio.spawn(
                    self.run(job, uid, requests, views=views, reads_overlays=reads_overlays)
                )
                running.add_done_callback(lambda _: theirs.close())
                try:
                    while True:
                        await aio.readable(output)
                        if not (data := os.read(output, _CHUNK)):
                            break
                        yield data
                        await fair_share.turn()
                    await running
                finally:
                    await aio.seen_through(aio.cancel(running))


async def each_of(requests: Iterable[Request]) -> Requests:
    for request in requests:
        yield request


async def _send_all(line: socket.socket, requests: Requests) -> None:
    line.setblocking(False)
    try:
        async with contextlib.aclosing(requests):
            async for request, fds in requests:
                while not _send(line, request, fds):
                    await aio.writable(line.fileno())
    finally:
        line.shutdown(socket.SHUT_WR)


def _send(line: socket.socket, request: TreeRequest, fds: Sequence[int]) -> bool:
    try:
        socket.send_fds(line, [json.dumps(request).encode()], fds)
    except BlockingIOError:
        return False
    return True
