"""Starts skopeo, gives up its privileges, and watches the download until it is whole."""

import asyncio
import contextlib
import encodings.idna  # noqa: F401 (loaded now: after the drop, the library may be unreadable)
import os
import selectors  # noqa: F401
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import idna.uts46data  # noqa: F401
import uvloop

from nodeagent.linux import aio, channel, privileges
from nodeagent.model.errors import (
    HostError,
    InvalidInputError,
    NodeagentError,
    RegistryError,
    VolumeFullError,
)
from nodeagent.model.units import Duration, Size
from nodeagent.supervisor.images.puller import failures, skopeo
from nodeagent.supervisor.images.puller.archive import Archive
from nodeagent.supervisor.images.puller.messages import Downloaded, Downloading, Failed, Pull
from nodeagent.supervisor.images.puller.relay import REFUSAL, Relay

_POLL_SECONDS = 0.1
_LEAST_BYTES = 256 * 1024
"""A download that gains less than this in `stall_seconds` has stalled."""
_SLOW_SYNC_SECONDS = 1
_MAX_SAID = 64 * 1024


def main() -> None:
    """Takes the channel to the supervisor as standard input."""
    os.setsid()  # The supervisor ends the whole group.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # systemd signals a whole unit.
    os.environ["LOCALDOMAIN"] = "."  # So that it looks names up as the proxy does.
    supervisor = socket.socket(fileno=sys.stdin.fileno())
    with contextlib.suppress(EOFError, ConnectionError):
        request, (for_archive, lifeline) = channel.Receiver[Pull](Pull).receive(supervisor)
        try:
            _pull(request, supervisor, socket.socket(fileno=for_archive), lifeline)
        except NodeagentError as error:
            channel.send(supervisor, Failed(error.reason, error.message))
        except (OSError, subprocess.SubprocessError) as error:
            channel.send(supervisor, Failed(HostError.reason, f"the puller failed: {error}"))
    os.killpg(0, signal.SIGKILL)  # With skopeo, if that still runs.


def _pull(request: Pull, supervisor: socket.socket, output: socket.socket, lifeline: int) -> None:
    Path("/proc/self/oom_score_adj").write_text("1000")
    os.nice(10)
    os.chdir(request.directory)
    (ours, theirs), errors = channel.socket_pair(), os.memfd_create("errors")
    process = skopeo.start(request, theirs, lifeline, errors)
    _, listeners, _, _ = socket.recv_fds(ours, 16, 2)
    relay = Relay(request.network, request.reference.registry, listeners)
    loop = uvloop.new_event_loop()
    skopeo.give_up_privileges(request.uid)
    privileges.hide_memory()
    loop.run_until_complete(_watch(request, process, relay, supervisor))
    if process.returncode:
        last = max(os.fstat(errors).st_size - _MAX_SAID, 0)
        said = os.pread(errors, _MAX_SAID, last).decode(errors="replace")
        was_refused = REFUSAL in said or "502" in said or relay.is_registry_down
        raise failures.explain(said, request, relay.refusal if was_refused else "")
    archive = Archive()
    channel.send(supervisor, Downloaded(archive.size, archive.digest))
    archive.send(output)


async def _watch(
    request: Pull, process: subprocess.Popen[bytes], relay: Relay, supervisor: socket.socket
) -> None:
    """Returns once skopeo has ended, or raises if the download is too large or too slow."""
    aio.spawn(relay.serve())
    began = gained_at = time.monotonic()
    reported = size_then = 0
    while process.poll() is None:
        await asyncio.sleep(_POLL_SECONDS)
        size, disk, now = _downloaded(), os.statvfs("."), time.monotonic()
        if size > request.max_bytes:
            most = Size(request.max_bytes)
            raise InvalidInputError(f"it is over the size limit of {most}; see images.max_size")
        if disk.f_blocks and disk.f_bavail * disk.f_frsize < request.floor_bytes:
            raise VolumeFullError(failures.NO_ROOM)
        if size != reported:
            channel.send(supervisor, Downloading(reported := size))
        if process.poll() is not None:
            return
        if now - began > request.total_seconds:
            raise RegistryError(
                f"the registry is too slow: the download took over "
                f"{Duration(request.total_seconds)}; see images.pull_timeout"
            )
        if size - size_then >= _LEAST_BYTES:
            size_then, gained_at = size, now
        elif now - gained_at > request.stall_seconds:
            if not _was_waiting_for_disk():
                raise RegistryError(
                    f"the registry is too slow: it sent under {Size(_LEAST_BYTES)} in "
                    f"{Duration(request.stall_seconds)}; see images.stall_timeout"
                )
            gained_at = time.monotonic()


def _downloaded() -> int:
    size = 0
    for name in os.listdir():
        with contextlib.suppress(FileNotFoundError):  # It has just got its final name.
            size += os.lstat(name).st_size
    return size


def _was_waiting_for_disk() -> bool:
    """skopeo syncs each blob, and a large one may take long enough to look like a stall."""
    began = time.monotonic()
    for name in os.listdir():
        with contextlib.suppress(OSError):
            fd = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
            try:
                if os.fstat(fd).st_size >= _LEAST_BYTES:
                    os.fsync(fd)
            finally:
                os.close(fd)
    return time.monotonic() - began > _SLOW_SYNC_SECONDS


main()
