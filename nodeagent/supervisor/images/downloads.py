"""Has the puller download an image into the node's `cache_dir`, and removes what it leaves."""

import contextlib
import fcntl
import functools
import os
import secrets
import shutil
import signal
import socket
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import NamedTuple

from nodeagent.ipc.launcher import StartService
from nodeagent.linux import aio, channel
from nodeagent.model.config import Registry
from nodeagent.model.errors import HostError, NodeagentError, error_class, printable
from nodeagent.model.references import Reference
from nodeagent.supervisor.images.logins import read_login
from nodeagent.supervisor.images.puller import messages
from nodeagent.supervisor.processes.interpreter import python_command
from nodeagent.supervisor.processes.launcher_link import LauncherLink, StartError
from nodeagent.supervisor.processes.remedies import explain_failure
from nodeagent.supervisor.settings import LiveSettings
from nodeagent.supervisor.storage.cache_dir import CacheDir
from nodeagent.supervisor.volume import writes
from nodeagent.supervisor.volume.uids import UidPool

_CHUNK = 1 << 20
_REPORTS = channel.Receiver[messages.Report](messages.Report)


class Download(NamedTuple):
    """A download is an OCI archive that can be read once, with the digest of its config."""

    size: int
    digest: str
    data: AsyncIterator[bytes]


class Downloader:
    """The downloader starts one puller for each image, and opens no file that it has written."""

    def __init__(
        self, settings: LiveSettings, launcher: LauncherLink, uids: UidPool | None, cache: CacheDir
    ) -> None:
        self._settings = settings
        self._launcher = launcher
        self._uids = uids
        self._cache = cache
        self._pulls = cache.path / "pulls"

    @contextlib.asynccontextmanager
    async def download(
        self, reference: Reference, registry: Registry, on_progress: Callable[[int], None]
    ) -> AsyncIterator[Download]:
        """When the block ends, no process and no file of the download is left."""
        settings, storage, space = self._settings.current, self._cache.storage, self._cache.space
        skopeo, bubblewrap = _program("skopeo", "skopeo"), _program("bwrap", "bubblewrap")
        file, limits = registry.login_file, settings.config.images
        login = await storage.run(read_login, file, reference) if file else {}
        await space.make_room()
        async with contextlib.AsyncExitStack() as held:
            uid = held.enter_context(self._uids.lease()) if self._uids else None
            directory = self._pulls / secrets.token_hex(8)
            locks = held.enter_context(contextlib.ExitStack())
            held.push_async_callback(lambda: aio.seen_through(self._erase(directory)))
            await aio.seen_through(storage.run(self._create, directory, uid, locks))
            request = messages.Pull(
                reference,
                login,
                str(directory),
                uid,
                skopeo,
                bubblewrap,
                settings.for_proxy,
                max_bytes=int(limits.max_size),
                floor_bytes=int(space.latest.floor),
                stall_seconds=float(limits.stall_timeout),
                total_seconds=float(limits.pull_timeout),
            )
            reports, archive = await held.enter_async_context(self._running(request))
            while isinstance(report := await _next_report(reports), messages.Downloading):
                on_progress(report.size)
            if isinstance(report, messages.Failed):
                raise error_class(report.reason)(printable(report.message))
            yield Download(report.size, report.digest, _chunks(archive))

    async def sweep(self) -> None:
        """Removes the downloads of supervisors that have died."""
        if self._pulls.is_dir():
            with contextlib.ExitStack() as locks:
                for path in await aio.seen_through(self._cache.storage.run(self._claim, locks)):
                    await self._erase(path)

    @contextlib.asynccontextmanager
    async def _running(
        self, request: messages.Pull
    ) -> AsyncIterator[tuple[aio.Channel[messages.Report], socket.socket]]:
        # Like the proxy, the puller gives up its privileges itself, once it has loaded.
        argv = python_command(messages.__package__ or "")
        with contextlib.ExitStack() as ours, contextlib.ExitStack() as theirs:
            line, their_line = channel.socket_pair()
            ours.enter_context(line), theirs.enter_context(their_line)
            archive, their_archive = socket.socketpair()
            ours.enter_context(archive), theirs.enter_context(their_archive)
            lifeline, their_lifeline = channel.pipe(ours, theirs)
            try:
                start = functools.partial(StartService, argv=argv, hidden=())
                process = await self._launcher.start(start, [their_line.fileno()])
            except StartError as error:
                raise explain_failure(error.failed) from None

            async def end() -> None:
                theirs.close()
                line.shutdown(socket.SHUT_RDWR)
                self._launcher.signal(process, signal.SIGKILL)
                await process.wait()
                while True:
                    await aio.readable(lifeline)
                    if not os.read(lifeline, _CHUNK):
                        return

            try:
                reports = aio.Channel(line, _REPORTS)
                await reports.send(request, [their_archive.fileno(), their_lifeline])
                theirs.close()
                yield reports, archive
            finally:
                await aio.seen_through(end())

    def _create(self, directory: Path, uid: int | None, locks: contextlib.ExitStack) -> None:
        """A directory is locked while in use, as nodes with other volumes may share the cache."""
        self._pulls.mkdir(mode=0o700, exist_ok=True)
        with contextlib.ExitStack() as not_swept:
            _lock(self._pulls, fcntl.LOCK_SH, not_swept)
            directory.mkdir(mode=0o700)
            _lock(directory, fcntl.LOCK_EX, locks)
        if uid is not None:
            os.chown(directory, uid, uid)

    def _claim(self, locks: contextlib.ExitStack) -> list[Path]:
        abandoned = []
        with contextlib.ExitStack() as none_created:
            _lock(self._pulls, fcntl.LOCK_EX, none_created)
            for name in writes.names_in(self._pulls):
                with contextlib.suppress(BlockingIOError, FileNotFoundError):
                    _lock(self._pulls / name, fcntl.LOCK_EX | fcntl.LOCK_NB, locks)
                    abandoned.append(self._pulls / name)
        return abandoned

    async def _erase(self, directory: Path) -> None:
        with contextlib.suppress(NodeagentError):  # Then the next sweep tries again.
            await self._cache.storage.erase(directory)


def _lock(directory: Path, how: int, until: contextlib.ExitStack) -> None:
    fcntl.flock(until.enter_context(writes.opened(directory, os.O_RDONLY)), how)


def _program(name: str, package: str) -> str:
    if not (path := shutil.which(name)):
        raise HostError(f"{name} is not on the node's PATH; run: apt-get install {package}")
    return os.path.realpath(path)


async def _next_report(reports: aio.Channel[messages.Report]) -> messages.Report:
    try:
        report, fds = await reports.receive()
    except EOFError:
        raise HostError("the puller was killed; see the node's log") from None
    channel.close_all(fds)
    return report


async def _chunks(archive: socket.socket) -> AsyncIterator[bytes]:
    while True:
        await aio.readable(archive.fileno())
        if not (chunk := archive.recv(_CHUNK)):
            return
        yield chunk
