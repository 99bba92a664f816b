"""From a child of the launcher to a program that measures or erases what sandboxes wrote."""

import os
import resource

from nodeagent.launcher import process
from nodeagent.launcher.child import Child
from nodeagent.launcher.steps import step
from nodeagent.linux import privileges, syscalls
from nodeagent.model.launcher_messages import STEP_EXEC, Tend
from nodeagent.model.plan import SYSTEM_PATH
from nodeagent.model.units import GI

_CAP_DAC_OVERRIDE, _CAP_DAC_READ_SEARCH, _CAP_FOWNER = 1, 2, 3


def tend(child: Child, request: Tend, output: int) -> None:
    os.setsid()
    with step("open", request.directory):
        os.fchdir(syscalls.openat2(request.directory, os.O_PATH, syscalls.RESOLVE_NO_SYMLINKS))
    nothing = os.open(os.devnull, os.O_RDWR)
    child.keep_only([nothing, output, nothing])
    # It is under no sandbox's caps, and a sandbox chose how large the tree is.
    resource.setrlimit(resource.RLIMIT_AS, (GI, GI))
    process.raise_oom_score(1000)
    os.nice(10)
    kept = (_CAP_DAC_OVERRIDE, _CAP_FOWNER) if request.may_write else (_CAP_DAC_READ_SEARCH,)
    with step("give up privileges"):
        privileges.become_keeping(request.uid, kept)
    with step(STEP_EXEC, request.argv[0]):
        os.execvpe(request.argv[0], request.argv, {"PATH": SYSTEM_PATH, "LC_ALL": "C"})
