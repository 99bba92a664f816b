"""Looks after one sandbox's guards, from the launcher's first report until they are taken away.

When the host replaces or removes a file, the kernel drops every mount on it, in every namespace. So
the keeper watches the mount table of the sandbox's stage.
"""

import asyncio
import contextlib
import functools
import os
import re
import select
from typing import NamedTuple

from nodeagent.ipc import launcher as messages
from nodeagent.ipc.guards import KEEP, Cover, Guarded, GuardReport, Guards, Placeholder
from nodeagent.linux import aio, channel
from nodeagent.model.errors import HostError, quoted
from nodeagent.supervisor.guards.moves import MoveWatch
from nodeagent.supervisor.guards.placeholders import Place, PlaceholderList
from nodeagent.supervisor.processes.launcher_link import LauncherLink, StartError
from nodeagent.supervisor.processes.remedies import explain_failure

_SETTLE_SECONDS = 0.05
"""A program that removes a file to write it anew has done so by then, and meets no placeholder."""
_ATTEMPTS = 20
_MAX_WARNINGS = 5
_REPORTS = channel.Receiver[GuardReport](GuardReport)


class _Stage(NamedTuple):
    """These descriptors come with the launcher's first report."""

    namespace: int
    mountinfo: int
    inotify: int


class GuardKeeper:
    """The keeper holds a sandbox's placeholders, and knows which of its covers still stand."""

    def __init__(
        self,
        guards: Guards,
        uid: int | None,
        launcher: LauncherLink,
        placeholders: PlaceholderList,
        *,
        may_renew: bool,
    ) -> None:
        self._guards = guards
        self._list = placeholders
        self._uid = uid
        self._launcher = launcher
        self.why_not_renewable = "" if may_renew else "its tier cannot do that while it runs"
        """If a lost cover cannot be made again, this says why, and the sandbox must be stopped."""
        self._line, self.launchers_end = channel.socket_pair()
        self._line.setblocking(False)
        self._placeholders: dict[Placeholder, int] = {}
        self._watched: dict[Cover, bytes] = {}
        """Those that the host could take away, with their places as mountinfo writes them."""
        self._stage: _Stage | None = None
        self._moves: MoveWatch | None = None
        self.warnings: tuple[str, ...] = ()
        asyncio.get_running_loop().add_reader(self._line.fileno(), self._take_reports)

    async def catch_up(self) -> None:
        """Takes in all that the launcher has reported, and lists the placeholders on disk."""
        self._take_reports()
        if places := self._shared_placeholders:
            await aio.seen_through(asyncio.to_thread(self._list.add, places))
        if self._moves:
            await self._moves.renew(self._watched)

    async def close(self) -> None:
        """Removes the placeholders. No process of the sandbox may be left."""

        def remove(fds: list[int], places: list[Place]) -> None:
            channel.close_all(fds)
            with contextlib.suppress(OSError):
                self._list.add(places)
            self._list.remove_all()

        asyncio.get_running_loop().remove_reader(self._line.fileno())
        self._take_reports()
        self._line.close()
        self.launchers_end.close()
        fds = [*self._placeholders.values(), *(self._stage or ())]
        await aio.in_reserved_thread(remove, fds, self._shared_placeholders)

    @property
    def _shared_placeholders(self) -> list[Place]:
        """Those that lie in a directory of the node or the volume, and so must be removed."""
        views = self._guards.views
        return [
            Place(views[each.view].host, os.fsdecode(each.path))
            for each in self._placeholders
            if each.is_removable and views[each.view].is_shared
        ]

    @property
    def own_placeholders(self) -> list[str]:
        """Those that lie in a workspace of the sandbox's own, as relative paths."""
        views = self._guards.views
        own = (each for each in self._placeholders if not views[each.view].is_shared)
        return [os.fsdecode(each.path) for each in own if each.is_removable]

    def _take_reports(self) -> None:
        with contextlib.suppress(BlockingIOError):
            while True:
                report, fds = _REPORTS.receive(self._line)
                if isinstance(report, Guarded):
                    self._take_covers(report, fds)
                elif self._placeholders.setdefault(report, fds[0]) != fds[0]:
                    os.close(self._placeholders[report])  # It may have been removed and made again.
                    self._placeholders[report] = fds[0]

    async def until_lost(self) -> str:
        """Returns once a cover is gone from its place, with that path for a message."""
        while not (self._stage and self._moves and self._watched):
            await asyncio.Future()
        _, mountinfo, inotify = self._stage
        with select.epoll() as changes:
            # It is always readable, and each change of the table is a new edge.
            changes.register(mountinfo, select.EPOLLIN | select.EPOLLET)
            changes.register(inotify, select.EPOLLIN)
            while True:
                changes.poll(0)
                if moved := self._moves.moved():
                    self.why_not_renewable = "under `review` its new name would not be hidden"
                    return quoted(os.fsencode(moved).decode(errors="replace"))
                if lost := self._lost():
                    return quoted(lost[0].path.decode(errors="replace") or ".")
                await self._moves.renew(self._watched)
                await aio.readable(changes.fileno())

    async def renew(self) -> None:
        """Makes the lost covers again, or raises. The sandbox must stand still meanwhile."""
        assert self._stage
        for _ in range(_ATTEMPTS):
            await asyncio.sleep(_SETTLE_SECONDS)
            if not (lost := self._lost()):
                return
            for each in lost:
                del self._watched[each]
            guards = Guards(self._guards.views, (*lost,))
            request = functools.partial(messages.GuardAgain, uid=self._uid, guards=guards)
            namespace, _, inotify = self._stage
            try:
                fds = [self.launchers_end.fileno(), namespace, inotify]
                exited = await (await self._launcher.start(request, fds)).wait()
            except StartError as error:
                raise explain_failure(error.failed) from None
            finally:
                await self.catch_up()
            if not exited or exited.status:
                raise HostError("the launcher's child was killed")
            if not self._lost():
                return
        raise HostError("the host keeps replacing it")

    def _lost(self) -> list[Cover]:
        assert self._stage
        os.lseek(mountinfo := self._stage.mountinfo, 0, os.SEEK_SET)
        table = b"".join(iter(functools.partial(os.read, mountinfo, 1 << 20), b""))
        points = {line.split(b" ", 5)[4] for line in table.split(b"\n") if line}
        return [each for each, place in self._watched.items() if place not in points]

    def _take_covers(self, report: Guarded, fds: list[int]) -> None:
        if fds:  # A backend's second attempt has a stage of its own.
            channel.close_all(self._stage or ())
            self._stage, self._watched = _Stage(*fds), {}
            self._moves = MoveWatch(self._guards.views, self._stage.inotify)
        for cover in report.covers:
            if (view := self._guards.views[cover.view]).host_can_change and cover.kind != KEEP:
                staged = (os.fsencode(view.staged) + b"/" + cover.path).rstrip(b"/")
                place = re.sub(rb"[ \t\n\\]", lambda found: b"\\%03o" % found[0][0], staged)
                self._watched[cover] = place
        shallow = (each for each in report.unmatched if re.fullmatch(r"[^/]*\*[^/]*", each.glob))
        self.warnings = self.warnings or tuple(
            f"{each.kind}: {quoted(each.glob)} matches nothing at the top of the workspace; for "
            f"every directory, write **/ before it"
            for each in [*shallow][:_MAX_WARNINGS]
        )
