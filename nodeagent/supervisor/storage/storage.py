"""The volume as the supervisor uses it: off the event loop, and with errors that name the cause."""

import asyncio
import collections
import contextlib
import functools
import logging
import os
import signal
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Coroutine,
    Hashable,
    Iterator,
    Sequence,
)
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

from nodeagent.ipc.launcher import Layers, RunVolumeTool
from nodeagent.linux import aio
from nodeagent.linux.clock import boot_seconds
from nodeagent.linux.mountinfo import mount_of, read_mounts
from nodeagent.linux.syscalls import CAP_DAC_OVERRIDE, CAP_DAC_READ_SEARCH, CAP_FOWNER
from nodeagent.model import locations
from nodeagent.model.config import Config
from nodeagent.model.errors import HostError, NodeagentError, VolumeError
from nodeagent.supervisor import fair_share
from nodeagent.supervisor.audit.upkeep import unmarked_sandboxes
from nodeagent.supervisor.processes.launcher_link import LauncherLink, Process, StartError
from nodeagent.supervisor.processes.remedies import explain_failure
from nodeagent.supervisor.storage.lease_keeper import LeaseKeeper, LeaseRenewer
from nodeagent.supervisor.storage.threads import SharedThreads
from nodeagent.supervisor.volume import agent_use, agents, lookups, writes
from nodeagent.supervisor.volume.agent_use import Use
from nodeagent.supervisor.volume.hibernated import Hibernated
from nodeagent.supervisor.volume.images import Images
from nodeagent.supervisor.volume.layout import Layout
from nodeagent.supervisor.volume.leases import Lease, Leases
from nodeagent.supervisor.volume.liveness import LivenessLock
from nodeagent.supervisor.volume.marks import Marks, in_use
from nodeagent.supervisor.volume.policies import Policies
from nodeagent.supervisor.volume.space import Space, mount_faults, space_of, volume_faults
from nodeagent.supervisor.volume.sweeps import SharedSweep

_log = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")

_MEASURE = ("du", "--summarize", "--one-file-system")
_ERASE = ("find", ".", "-xdev", "-mindepth", "1", "-delete")
_UNLOCK = ("chmod", "--recursive", "u+rwX", ".")
_ERASURES_FOR_EACH = 8
"""So many trees are erased at a time for one account."""
_UNMARKING_SECONDS = 1
_LOCAL = ("ext4", "xfs", "btrfs", "tmpfs", "overlay")


def open_volume(config: Config, *, private: bool) -> tuple[Layout, LivenessLock]:
    path = config.state_dir or locations.default_state_dir(private=private)
    try:
        os.makedirs(path, mode=0o700, exist_ok=True)
        if not os.access(path, os.W_OK):
            raise PermissionError(0, "it is not writable")
        layout = Layout(Path(path).resolve())
        layout.claim()
        return layout, LivenessLock(layout.locks)
    except OSError as error:
        problem = f"cannot use {path}: {error.strerror}; set state_dir or XDG_STATE_HOME"
        with contextlib.suppress(OSError):
            for fault in mount_faults(
                f"the volume at {path}", os.statvfs(path).f_flag & os.ST_RDONLY
            ):
                problem = f"{fault}, or set state_dir or XDG_STATE_HOME"
        raise HostError(problem) from None


class Storage:
    """Storage runs the volume's blocking functions in threads, and turns OSError into ours."""

    def __init__(
        self, layout: Layout, liveness: LivenessLock, config: Config, launcher: LauncherLink
    ) -> None:
        self.layout = layout
        self.leases = Leases(liveness, float(config.volume.lease))
        self.marks = Marks(liveness)
        self.images = Images(layout, liveness, self.marks)
        self.hibernated = Hibernated(layout, self.leases, liveness)
        self.policies = Policies(layout)
        self.liveness = liveness
        self._config = config
        mount = mount_of(str(layout.root), read_mounts())
        self.filesystem = mount.filesystem if mount else ""
        self.is_local = self.filesystem in _LOCAL
        self._launcher = launcher
        # Separate threads, so that a slow volume holds up no other work.
        self._threads = SharedThreads()
        self._renewer = LeaseRenewer(self.leases.term, launcher.send_deadlines)
        self._urgent = ThreadPoolExecutor(4, "urgent")
        self._space = self.measure_space()
        self._faults_of_mounts = (*_faults_of_mounts(config),)
        self._erasing = collections.defaultdict[str, asyncio.Semaphore](
            lambda: asyncio.Semaphore(_ERASURES_FOR_EACH)
        )
        self._before_finishing: list[Callable[[], None]] = []
        self._background: set[asyncio.Task[None]] = set()

    @property
    def warnings(self) -> tuple[str, ...]:
        """What spoils workspaces, with remedies. A remote volume is judged as last measured."""
        if self.is_local:
            with contextlib.suppress(OSError):
                self.measure_space()
        return volume_faults(self.layout.root, self._space) + self._faults_of_mounts

    def measure_space(self) -> Space:
        """Asks the filesystem, which may block. Any thread may call this."""
        self._space = space = space_of(self.layout.root, self._config.volume.min_free)
        return space

    async def run(self, work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Runs it in one of the threads that are the current account's share."""
        return await self.run_for(fair_share.current_account(), work, *args, **kwargs)

    async def run_for(
        self, owner: Hashable, work: Callable[P, T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Is `run` for work that must not wait even for the current account's other calls."""
        with _as_volume_errors():
            return await self._threads.run(owner, functools.partial(work, *args, **kwargs))

    async def run_urgent(self, work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Is `run` for the node's own short calls, such as the halt's, in threads kept for them."""
        call = functools.partial(work, *args, **kwargs)
        with _as_volume_errors():
            return await asyncio.get_running_loop().run_in_executor(self._urgent, call)

    async def run_quick(self, work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Is `run` for a read that a local filesystem answers sooner than a thread would wake."""
        if not self.is_local:
            return await self.run(work, *args, **kwargs)
        with _as_volume_errors():
            return work(*args, **kwargs)

    async def poll_urgent(self, work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Is `run_urgent` for a read that a local filesystem answers at once, like `run_quick`."""
        if not self.is_local:
            return await self.run_urgent(work, *args, **kwargs)
        with _as_volume_errors():
            return work(*args, **kwargs)

    async def sweep_in_turn(self, name: str, sweep: Callable[[], Awaitable[object]]) -> bool:
        """Runs a sweep that serves all nodes, or returns False if it is not this one's turn.

        A local volume has too few nodes for them to take turns.
        """
        if self.is_local:
            await sweep()
            return True
        if not await self.run_for("sweeps", (shared := SharedSweep(self.layout, name)).begin):
            return False
        try:
            await sweep()
        finally:  # In the background, so that a silent server cannot hold up a shutdown.
            self.in_background(self.run_for("sweeps", shared.end))
        return True

    def in_background(self, work: Coroutine[Any, Any, object]) -> asyncio.Task[None]:
        """Starts work for which no caller waits. A failure is logged."""

        async def attempt() -> None:
            try:
                await work
            except NodeagentError as error:
                _log.warning("%s", error)

        self._background.add(task := aio.spawn(attempt()))
        task.add_done_callback(self._background.discard)
        return task

    def before_finishing(self, hurry: Callable[[], None]) -> None:
        """Has `hurry` called when the node is about to wait for its background work."""
        self._before_finishing.append(hurry)

    async def finish_background_work(self, patience: float) -> None:
        for hurry in self._before_finishing:
            hurry()
        if self._background:
            await asyncio.wait(self._background, timeout=patience)
            await aio.cancel(*self._background)

    async def take_lease(self, agent: str, session: str) -> LeaseKeeper:
        """Takes a session. If the caller is cancelled meanwhile, the lease is left to run out."""
        return await self.take_lease_at(self.layout.lease(agent, session))

    async def take_lease_at(self, path: Path) -> LeaseKeeper:
        return self._renewer.keep(*await self.run(self._take_lease, path))

    @contextlib.asynccontextmanager
    async def marked(self, put: Callable[[], tuple[T, Path]]) -> AsyncIterator[T]:
        """Runs `put`, which returns a value and a mark, and keeps the mark during the block."""

        async def mark() -> T:
            value, path = await self.run(put)
            held.push_async_callback(self._unmark, path)
            return value

        async with contextlib.AsyncExitStack() as held:
            yield await aio.seen_through(mark())

    def using_agent(
        self, agent: str, user: str, use: Use, directories: Sequence[Path] = ()
    ) -> contextlib.AbstractAsyncContextManager[int | None]:
        """Makes an agent's directories usable, and gives its uid unless the node is rootless."""

        def begin() -> tuple[int | None, Path]:
            self.layout.check_format()
            mark = agent_use.begin(self.layout, self.marks, agent, user, use)
            try:
                if use in (Use.WORKSPACE_ALONE, Use.AGENT_ALONE):
                    self._require_unused_by_first_release(agent)
                return None if use is Use.AGENT_ALONE else self._prepare(agent, directories), mark
            except BaseException:
                self.marks.remove(mark)
                raise

        return self.marked(begin)

    async def measure(self, directory: Path, uid: int | None, *, counts_files: bool = False) -> int:
        """Walks the directory at once. Only `Walks` calls this, as it decides whose turn it is."""
        argv = (*_MEASURE, "--inodes" if counts_files else "--block-size=1")
        is_whole, said = await self._run_tool(argv, directory, uid, may_write=False)
        # An NFS server ignores capabilities, but may obey root.
        if not (is_whole or self.is_local):
            with contextlib.suppress(NodeagentError):
                said += (await self._run_tool(argv, directory, None, may_write=False))[1]
        if not (amounts := [int(word) for word in said.split() if word.isdigit()]):
            raise VolumeError(f"cannot measure {directory}")
        return max(amounts)

    async def erase(self, trashed: Path) -> None:
        """Erases a directory in the trash. What sandboxes wrote is erased as their user."""
        async with self._erasing[fair_share.current_account()]:
            await self._erase(trashed)

    async def erase_written(self, directory: Path) -> None:
        """Erases a workspace or a home where it lies, as its owner."""
        owner = await self.run(agents.prepare_to_erase, directory) or None
        is_erased, _ = await self._run_tool(_ERASE, directory, owner, may_write=True)
        if not (is_erased or self.is_local):  # An NFS server ignores capabilities.
            for argv in (_UNLOCK, _ERASE):
                await self._run_tool(argv, directory, owner, may_write=True)
        with contextlib.suppress(VolumeError):
            await self.run(directory.rmdir)

    async def _erase(self, trashed: Path) -> None:
        for directory in await self.run(agents.written_by_sandboxes, trashed):
            await self.erase_written(directory)
        await self.run(agents.release_uid, self.layout, trashed)
        await self._run_tool(_ERASE, trashed, None, may_write=True)
        await self.run(trashed.rmdir)

    async def empty_trash(self) -> None:
        for name in await self.run(writes.names_in, self.layout.trash):
            with contextlib.suppress(NodeagentError):  # Another node may be at it too.
                await self.erase(self.layout.trash / name)

    async def _unmark(self, mark: Path) -> None:
        if self.is_local:
            self.marks.remove(mark)
        else:  # A halt waits for this, so it must not wait for other calls, or for a silent server.
            removing = self.in_background(self.run_for("takedown", self.marks.remove, mark))
            await asyncio.wait([removing], timeout=_UNMARKING_SECONDS)

    def _require_unused_by_first_release(self, agent: str) -> None:
        lookups.refresh(self.layout.root, self.layout.audit)
        for sandbox in filter(None, unmarked_sandboxes(self.layout.audit, self.liveness, agent)):
            raise in_use(sandbox, f"the agent {agent} on a node of an earlier version")

    def _take_lease(self, path: Path) -> tuple[Lease, float]:
        self.layout.check_format()
        asked_at = boot_seconds()
        return self.leases.take(path), asked_at

    def _prepare(self, agent: str, directories: Sequence[Path]) -> int | None:
        uid = None
        if os.geteuid() == 0:
            uid = agents.uid_of(self.layout, agent, self._config.volume.agent_uids)
            if uid in self._config.uids:
                raise VolumeError(
                    f"the uid of {agent}, {uid}, lies in this node's `uids`; move them"
                )
        for directory in directories:
            agents.prepare(directory, uid)
        return uid

    @contextlib.asynccontextmanager
    async def running_tool(
        self,
        argv: tuple[str, ...],
        directory: Path,
        uid: int | None,
        capabilities: tuple[int, ...],
        streams: list[int],
        *,
        lower: tuple[str, ...] = (),
        work: str = "",
        views: tuple[Layers, ...] = (),
    ) -> AsyncIterator[Process]:
        """Runs a program there, for no longer than the block, on that input and output.

        `RunVolumeTool` explains `lower`, `work` and `views`.
        """
        request = functools.partial(
            RunVolumeTool,
            argv=argv,
            directory=str(directory),
            uid=uid if os.geteuid() == 0 else None,
            capabilities=capabilities,
            lower=lower,
            work=work,
            views=views,
        )
        try:
            process = await self._launcher.start(request, streams)
        except StartError as error:
            raise explain_failure(error.failed) from None
        try:
            yield process
        finally:
            self._launcher.signal(process, signal.SIGKILL)
            await process.wait()

    async def _run_tool(
        self, argv: tuple[str, ...], directory: Path, uid: int | None, *, may_write: bool
    ) -> tuple[bool, bytes]:
        """Runs it as the sandboxes' uid, but able to get past the permissions that they set.

        It returns whether the program succeeded, and the start of its output.
        """
        kept = (CAP_DAC_OVERRIDE, CAP_FOWNER) if may_write else (CAP_DAC_READ_SEARCH,)
        with _as_volume_errors(), open(os.memfd_create("output"), "rb", buffering=0) as output:
            async with self.running_tool(
                argv, directory, uid, kept, [output.fileno()] * 2
            ) as process:
                exited = await process.wait()
            return bool(exited and not exited.status), os.pread(output.fileno(), 64, 0)


def _faults_of_mounts(config: Config) -> Iterator[str]:
    for root in config.mounts:
        with contextlib.suppress(OSError):
            flags = os.statvfs(root.path).f_flag & ~(0 if root.writable else os.ST_RDONLY)
            yield from mount_faults(f"{root.path}, which callers may mount,", flags)


@contextlib.contextmanager
def _as_volume_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise writes.volume_error(error) from None
