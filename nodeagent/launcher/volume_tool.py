"""From a child of the launcher to a program that works on files which cannot be trusted."""

import os
import resource

from nodeagent.ipc.launcher import SYSTEM_PATH, RunVolumeTool, Step
from nodeagent.launcher import namespaces, overlays, process
from nodeagent.launcher.child import Child
from nodeagent.launcher.steps import step
from nodeagent.linux import privileges, syscalls

_MAX_MEMORY = 1 << 30


def run(child: Child, request: RunVolumeTool, streams: list[int]) -> None:
    os.setsid()
    views = []
    if request.views:
        namespaces.unshare_mounts()
        views = overlays.open_views(request.views)
    with step(Step.OPEN, request.directory):
        _enter(request.directory, request.uid)
    if request.lower:
        _enter_overlay(request)
    child.keep_only([*streams, os.open(os.devnull, os.O_WRONLY), *views])
    # It is under no sandbox's caps, and someone else chose how large its work is.
    resource.setrlimit(resource.RLIMIT_AS, (_MAX_MEMORY, _MAX_MEMORY))
    process.raise_oom_score(1000)
    os.nice(10)
    with step(Step.DROP_PRIVILEGES):
        privileges.become_keeping(request.uid, request.capabilities)
    with step(Step.EXECUTE, request.argv[0]):
        os.execvpe(request.argv[0], request.argv, {"PATH": SYSTEM_PATH, "LC_ALL": "C"})


def _enter(directory: str, uid: int | None) -> None:
    found = syscalls.openat2(directory, os.O_PATH, syscalls.RESOLVE_NO_SYMLINKS)
    try:
        os.fchdir(found)
    except PermissionError:  # An NFS server may let in the owner, and not root.
        if uid is None:
            raise
        os.seteuid(uid)
        os.fchdir(found)
        os.seteuid(0)


def _enter_overlay(request: RunVolumeTool) -> None:
    """Covers the working directory with an overlay, which ends with this process."""
    namespaces.unshare_mounts()
    options = [
        f"lowerdir={':'.join(reversed(request.lower))},upperdir=.,workdir={request.work}",
        # The upper layer must stand alone, to be a lower layer of other overlays.
        "redirect_dir=nofollow,index=off,metacopy=off",
        "volatile",  # The supervisor syncs it. A sync on unmounting would hold up a kill.
        *["userxattr"] * (os.geteuid() != 0),
    ]
    with step(Step.MOUNT_OVERLAY, request.directory):
        syscalls.mount("overlay", ".", syscalls.MS_NOSUID | syscalls.MS_NODEV, ",".join(options))
        os.chdir(f"../{os.path.basename(request.directory)}")
