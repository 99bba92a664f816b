"""From a child of the launcher to a program that works on files which cannot be trusted."""

import os
import resource

from nodeagent.ipc.launcher import SYSTEM_PATH, RunVolumeTool, Step
from nodeagent.launcher import process
from nodeagent.launcher.child import Child
from nodeagent.launcher.steps import step
from nodeagent.linux import privileges, syscalls

_MAX_MEMORY = 1 << 30


def run(child: Child, request: RunVolumeTool, streams: list[int]) -> None:
    os.setsid()
    with step(Step.OPEN, request.directory):
        os.fchdir(syscalls.openat2(request.directory, os.O_PATH, syscalls.RESOLVE_NO_SYMLINKS))
    child.keep_only([*streams, os.open(os.devnull, os.O_WRONLY)])
    # It is under no sandbox's caps, and someone else chose how large its work is.
    resource.setrlimit(resource.RLIMIT_AS, (_MAX_MEMORY, _MAX_MEMORY))
    process.raise_oom_score(1000)
    os.nice(10)
    with step(Step.DROP_PRIVILEGES):
        privileges.become_keeping(request.uid, request.capabilities)
    with step(Step.EXECUTE, request.argv[0]):
        os.execvpe(request.argv[0], request.argv, {"PATH": SYSTEM_PATH, "LC_ALL": "C"})
