"""From a child of the launcher to a process in a live sandbox."""

import contextlib
import errno
import os
import signal
import time
from collections.abc import Callable

from nodeagent.launcher import namespaces, process, terminal
from nodeagent.launcher.child import Child
from nodeagent.launcher.steps import step
from nodeagent.linux import privileges, syscalls
from nodeagent.model.launcher_messages import (
    STEP_CHDIR,
    STEP_EXEC,
    STEP_FORK,
    Confinement,
    Enter,
    Terminate,
)

# Above the holder's, so that the OOM killer takes a command and leaves the sandbox standing.
_OOM_SCORE = 500

Announce = Callable[[int], None]
"""Tells the launcher the pid of the process that stands for the request from now on."""


def run_command(child: Child, request: Enter, fds: list[int], announce: Announce) -> None:
    holder, *streams = fds
    uid = request.confinement.uid
    if uid is not None:
        for stream in streams:
            os.fchown(stream, uid, uid)  # Or the command could not open /dev/stdout.
    _enter(holder, request.confinement, announce)

    os.setsid()
    if request.terminal:
        master, slave = terminal.open_controlling(request.terminal)
        child.hand_over([master])
        streams = [slave] * 3
    child.keep_only(streams)
    process.limit_resources()
    with step(STEP_CHDIR, request.cwd):
        os.chdir(request.cwd)
    with step(STEP_EXEC, request.argv[0]):
        _execute(request.argv, request.env)


def terminate_all(request: Terminate, holder: int, announce: Announce) -> None:
    """From inside, pid -1 is every process but PID 1 and the caller, and none can fork past it."""
    _enter(holder, request.confinement, announce)
    process.close_descriptors()
    with contextlib.suppress(ProcessLookupError):
        os.kill(-1, signal.SIGTERM)
        os.kill(-1, signal.SIGCONT)
        pause = 0.001
        while True:
            time.sleep(pause)
            pause = min(2 * pause, 0.05)
            os.kill(-1, 0)


def _enter(holder: int, confinement: Confinement, announce: Announce) -> None:
    """Returns in a new process, which the sandbox can first see when it is fully confined."""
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
    with step(STEP_FORK):
        pid = os.fork()
    if pid:
        announce(pid)
        os._exit(0)


def _execute(argv: tuple[str, ...], env: dict[str, str]) -> None:
    """As execvp(3), with the command's own PATH."""
    name = argv[0]
    directories = env.get("PATH", "").split(":")
    candidates = [name] if "/" in name else [f"{path or '.'}/{name}" for path in directories]
    failure: OSError = FileNotFoundError(errno.ENOENT, "")
    for path in candidates:
        try:
            os.execve(path, argv, env)
        except (FileNotFoundError, NotADirectoryError):
            continue
        except OSError as error:
            if error.errno == errno.ENOEXEC:
                os.execve("/bin/sh", ("sh", path, *argv[1:]), env)
            failure = error
    raise failure
