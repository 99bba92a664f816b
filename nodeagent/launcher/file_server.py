"""From a child of the launcher to init's file calls, on a workspace or a home with no sandbox."""

import os

from nodeagent.ipc.launcher import STAGE, ServeFiles, Step
from nodeagent.launcher import mounts, namespaces, process
from nodeagent.launcher.child import Child
from nodeagent.launcher.steps import step
from nodeagent.linux import privileges, syscalls

_ARGUMENT = "files"


def serve(child: Child, request: ServeFiles, calls: int, answers: int, program: int) -> None:
    """Its root holds only that directory, at the path that a sandbox has it at."""
    os.setsid()
    process.raise_oom_score(1000)
    namespaces.unshare_mounts()
    mounts.mount_proc()
    tree = mounts.detach(request.source, request.uid)
    os.umask(0o022)
    mounts.stage([])
    with step(Step.STAGE_MOUNTS, STAGE):
        mounts.attach(tree, STAGE + request.at)
        syscalls.mount("tmpfs", STAGE, syscalls.MS_REMOUNT | syscalls.MS_RDONLY)
    child.keep_only([calls, answers, os.open(os.devnull, os.O_WRONLY), program])
    process.limit_resources()
    with step(Step.DROP_PRIVILEGES):
        os.chroot(STAGE)
        os.chdir("/")
        privileges.empty_bounding_set()
        process.become(request.uid)
        privileges.drop_capabilities()
    with step(Step.EXECUTE, "init"):
        os.execve(3, ("init", _ARGUMENT), {})
