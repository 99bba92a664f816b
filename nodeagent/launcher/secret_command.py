"""From a child of the launcher to an operator's program that prints a secret."""

import os
import resource

from nodeagent.ipc.launcher import RunSecretCommand, Step
from nodeagent.launcher import mounts, namespaces, process
from nodeagent.launcher.child import Child
from nodeagent.launcher.steps import step
from nodeagent.linux import privileges, syscalls


def run(child: Child, request: RunSecretCommand, output: int) -> None:
    """The program has a PID namespace of its own, so not even a daemon of its outlives it."""
    os.setsid()
    with step(Step.CREATE_NAMESPACES):
        syscalls.unshare(syscalls.CLONE_NEWPID)
    _go_on_in_a_child()
    privileges.die_with_parent()
    namespaces.unshare_mounts()
    mounts.mount_proc()
    for directory in request.hidden:
        mounts.hide(directory)
    _go_on_in_a_child()  # As PID 1 it would ignore most signals.
    nothing = os.open(os.devnull, os.O_RDWR)
    child.keep_only([nothing, output, nothing])
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    process.raise_oom_score(1000)
    os.umask(0o077)
    if request.ids:
        with step(Step.BECOME_UID, request.ids[0]):
            privileges.become_user(*request.ids)
    with step(Step.DROP_PRIVILEGES):
        privileges.forbid_new_privileges()
    with step(Step.EXECUTE, request.program):
        os.execve(request.program, request.argv, request.env)


def _go_on_in_a_child() -> None:
    """The parent lets go of every descriptor, and then ends with the child's status."""
    if pid := os.fork():
        process.close_descriptors()
        while (reaped := os.wait())[0] != pid:
            pass
        code = os.waitstatus_to_exitcode(reaped[1])
        os._exit(code if code >= 0 else 128 - code)
