"""From a child of the launcher to gVisor's runsc, as root of a user namespace of its own."""

import os
import socket

from nodeagent.ipc.launcher import (
    STAGED_BUNDLE,
    STAGED_RUNSC,
    STEP_EXEC,
    STEP_NAMESPACES,
    Build,
    RunscConfig,
    Visit,
)
from nodeagent.launcher import idmap, process, terminal
from nodeagent.launcher.child import Child
from nodeagent.launcher.steps import step
from nodeagent.linux import privileges, syscalls
from nodeagent.linux.channel import memfd_with

# runsc is then a PID 1, so that all of its processes die with it, and it with this one.
_AS_PID_1 = ("/usr/bin/unshare", "--pid", "--fork", "--kill-child", "--mount-proc")
_OF_RUNSC = syscalls.CLONE_NEWUSER | syscalls.CLONE_NEWNS | syscalls.CLONE_NEWPID


class Namespaces:
    def __init__(self, runsc_config: RunscConfig) -> None:
        self._visor = runsc_config
        mapping = "\n".join(f"{inside} {host} 1" for inside, host in runsc_config.uids.items())
        with step(STEP_NAMESPACES):
            made = idmap.new_namespaces(mapping, mapping, with_network=runsc_config.has_own_stack)
        self._user, self.network = made[0], made[1] if runsc_config.has_own_stack else None

    def move_in(self, runsc: int, request: Build) -> tuple[str, ...]:
        """Returns what to execute."""
        with step("prepare for runsc"):
            os.mknod(STAGED_RUNSC)  # Its own place may be one that only root can search.
            syscalls.move_mount(runsc, STAGED_RUNSC)
            os.mkdir(STAGED_BUNDLE)
            syscalls.mount("tmpfs", STAGED_BUNDLE, 0, f"size=8m,mode=700,uid={self._visor.uids[0]}")
            with open(f"{STAGED_BUNDLE}/config.json", "wb") as config:
                config.write(self._visor.config)
        with step("load the seccomp filter"):
            for program in request.confinement.filters:
                syscalls.seccomp(program)
        with step(STEP_NAMESPACES):
            if self.network is not None:
                syscalls.setns(self.network, syscalls.CLONE_NEWNET)
            syscalls.setns(self._user, syscalls.CLONE_NEWUSER)
            privileges.become(0)
        return (*_AS_PID_1, STAGED_RUNSC, *request.argv[1:])


def visit(child: Child, request: Visit, fds: list[int]) -> None:
    runsc, report, *streams = fds
    assert request.confinement.uid
    os.fchown(report, request.confinement.uid, request.confinement.uid)
    process.raise_oom_score(0)
    process.join_cgroups(request.confinement.cgroup_files)
    with step("enter the sandbox"):
        syscalls.setns(runsc, syscalls.CLONE_NEWNET)
        syscalls.setns(runsc, _OF_RUNSC)
        privileges.become(0)
    child.continue_in_child()
    os.setsid()
    if request.terminal:
        master, slave = terminal.open_controlling(request.terminal)
        child.hand_over([master] * 2)
        streams = [slave] * 3
    listener = [_listen(child)] if request.listens else []
    child.keep_only([*streams, memfd_with(request.content), report, *listener])
    with step(STEP_EXEC, STAGED_RUNSC):
        os.execve(STAGED_RUNSC, (STAGED_RUNSC, *request.argv), {})


def _listen(child: Child) -> int:
    """Hands over a socket that keeps no name, and returns the only path to it."""
    name = f"{STAGED_BUNDLE}/{os.getpid()}.sock"
    with step("listen at", name):
        child.hand_over([socket.create_server(name, family=socket.AF_UNIX).detach()])
        path = os.open(name, os.O_PATH)
        os.unlink(name)
    return path
