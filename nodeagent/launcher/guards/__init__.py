"""This package hides and protects paths, and puts mounts within other mounts.

It all happens on the stage, before the backend copies that into the sandbox. A sandbox may have
written any of these trees, so each path is opened with links forbidden, and as the sandbox's uid.

    matching.py      finds the paths that match a glob
    resolving.py     finds all that must be covered for a path, through its links and other names
    placeholders.py  makes a path that is absent, so that it can be covered
    covers.py        makes the mounts
"""

import contextlib
import functools
import os
import socket

from nodeagent.ipc.guards import KEEP, MOUNT, Cover, Guarded, GuardGlob, Guards
from nodeagent.ipc.launcher import STAGED_SCRATCH, GuardAgain, Step
from nodeagent.launcher import process
from nodeagent.launcher.guards import covers
from nodeagent.launcher.guards.placeholders import Placeholders
from nodeagent.launcher.guards.resolving import Resolver
from nodeagent.launcher.steps import step
from nodeagent.linux import channel, syscalls
from nodeagent.linux.mountinfo import is_within, read_mounts


def mount(guards: Guards, uid: int | None, reports: int) -> None:
    """Guards a sandbox that is being built."""
    with step(Step.GUARD, "the workspace"):
        for top in {each.top for each in guards.views if is_within(each.top, STAGED_SCRATCH)}:
            covers.bind_onto_itself(top)  # A snapshot reads the mount beneath, which stays bare.
        shared = {each.top for each in guards.views if each.host_can_change}
        covers.prepare(shared)
    with socket.socket(fileno=reports) as line:
        is_watched = guards.covers or any(each.kind != KEEP for each in guards.globs)
        inotify = _new_inotify(uid) if shared and is_watched else None
        made, unmatched = _cover_all(guards, uid, line, inotify, set())
        watching = []
        if inotify is not None:
            files = (os.open(f"/proc/self/{name}", os.O_RDONLY) for name in ("ns/mnt", "mountinfo"))
            watching = [*files, inotify]
        channel.send(line, Guarded(made, unmatched), watching)


def mount_again(request: GuardAgain, reports: int, namespace: int, inotify: int) -> None:
    """Makes the covers that a sandbox has lost. It must stand still meanwhile."""
    with step(Step.ENTER_SANDBOX):
        syscalls.setns(namespace, syscalls.CLONE_NEWNS)
    with socket.socket(fileno=reports) as line:
        standing = {each.point for each in read_mounts()}
        made, _ = _cover_all(request.guards, request.uid, line, inotify, standing)
        channel.send(line, Guarded(made))


def _cover_all(
    guards: Guards, uid: int | None, line: socket.socket, inotify: int | None, standing: set[str]
) -> tuple[tuple[Cover, ...], tuple[GuardGlob, ...]]:
    """Returns the covers, and the globs that matched nothing."""
    as_sandbox = functools.partial(process.using_files_as, uid)
    mounter = covers.Mounter(guards.views, as_sandbox, inotify, standing)
    resolver = Resolver(guards.views, Placeholders(guards.views, line))
    mounts = [each for each in guards.covers if each.kind == MOUNT]
    for each in mounts:
        with step(Step.MOUNT_WITHIN, each.path.decode(errors="replace")):
            with as_sandbox():
                resolver.make_mount_point(each)
            mounter.mount([each], ())
    with as_sandbox():
        for lost in (each for each in guards.covers if each.kind != MOUNT):
            with step(Step.GUARD, lost.path.decode(errors="replace")):
                resolver.add_again(lost)
        unmatched = []
        for glob in guards.globs:
            with step(Step.GUARD, glob.glob):
                if not resolver.add_matches(glob):
                    unmatched.append(glob)
        with step(Step.GUARD, "the other names of guarded files"):
            resolver.add_hard_links()
        with step(Step.GUARD, "the workspace"):
            found = resolver.covers()
    mounter.mount(found, resolver.passed)
    return (*mounts, *found), (*unmatched,)


def _new_inotify(uid: int | None) -> int:
    """Each user may have only so many, and they count against the effective uid."""
    with step(Step.WATCH_GUARDS), contextlib.ExitStack() as undo:
        if uid is not None:
            os.seteuid(uid)
            undo.callback(os.seteuid, 0)
        return syscalls.inotify_init()
