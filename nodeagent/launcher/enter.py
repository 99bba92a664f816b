"""From a child of the launcher to a process in a live sandbox.

The child joins the sandbox and gives up every privilege, but only its own children are in the
sandbox's PID namespace. So the sandbox first sees a process when that is fully confined.
"""

import contextlib
import errno
import os
import signal
import time
from collections.abc import Callable

from nodeagent.ipc.launcher import (
    STEP_CHDIR,
    STEP_EXEC,
    STEP_FORK,
    Confinement,
    Enter,
    Program,
    Terminate,
)
from nodeagent.launcher import namespaces, process, terminal
from nodeagent.launcher.child import Child
from nodeagent.launcher.steps import step
from nodeagent.linux import privileges, syscalls

WAITING = "nodeagent-ready"
"""The name of a child that waits for its program."""

# Above the holder's, so that the OOM killer takes a command and leaves the sandbox standing.
_OOM_SCORE = 500


def run_command(child: Child, request: Enter, holder: int) -> None:
    _confine(holder, request.confinement)
    process.limit_resources()
    privileges.set_name(WAITING)
    program, streams = child.receive_program()
    with step(STEP_CHDIR, program.cwd):
        os.chdir(program.cwd)
    if program.terminal:
        child.continue_in_child()
        os.setsid()
        master, slave = terminal.open_controlling(program.terminal)
        child.hand_over([master] * 2)
        child.keep_only([slave] * 3)
        _execute(program, os.execve)
    else:  # With no fork, since to copy this process and discard the copy takes longer than `true`.
        child.keep_only(streams)
        child.announce(_execute(program, syscalls.posix_spawn))
        process.close_descriptors()  # Now, as an exit closes them only once the memory is freed.


def terminate_all(child: Child, request: Terminate, holder: int) -> None:
    """From inside, pid -1 is every process but PID 1 and the caller, and none can fork past it."""
    _confine(holder, request.confinement)
    child.continue_in_child()
    process.close_descriptors()
    with contextlib.suppress(ProcessLookupError):
        os.kill(-1, signal.SIGTERM)
        os.kill(-1, signal.SIGCONT)
        pause = 0.001
        while True:
            time.sleep(pause)
            pause = min(2 * pause, 0.05)
            os.kill(-1, 0)


def _confine(holder: int, confinement: Confinement) -> None:
    process.raise_oom_score(_OOM_SCORE)
    process.join_cgroups(confinement.cgroup_files)
    namespaces.join_network(holder)
    process.become(confinement.uid)
    privileges.hide_memory()
    namespaces.join_the_rest(holder)
    privileges.empty_bounding_set()
    privileges.drop_capabilities()
    with step("load the seccomp filter"):
        for program in confinement.filters:
            syscalls.seccomp(program)


def _execute(program: Program, run: Callable[[str, tuple[str, ...], dict[str, str]], int]) -> int:
    """As execvp(3), with the command's own PATH."""
    name, *arguments = argv = program.argv
    on_path = (f"{path or '.'}/{name}" for path in program.env.get("PATH", "").split(":"))
    failure: OSError = FileNotFoundError(errno.ENOENT, "")
    for path in [name] if "/" in name else on_path:
        try:
            if path != name:
                os.stat(path)  # Each attempt would cost a process.
            try:
                return run(path, argv, program.env)
            except OSError as error:
                if error.errno != errno.ENOEXEC:
                    raise
                return run("/bin/sh", ("sh", path, *arguments), program.env)
        except (FileNotFoundError, NotADirectoryError):
            continue
        except OSError as error:
            failure = error
    is_forks = failure.errno in (errno.EAGAIN, errno.ENOMEM)
    with step(STEP_FORK) if is_forks else step(STEP_EXEC, name):
        raise failure
