"""From a child of the launcher to gVisor's runsc, as root of a user namespace of its own."""

import os
import socket

from nodeagent.ipc.launcher import (
    STAGED_BUNDLE,
    STAGED_RUNSC,
    Build,
    ForwardPort,
    RunscConfig,
    Step,
)
from nodeagent.launcher import idmap, process
from nodeagent.launcher.child import Child
from nodeagent.launcher.steps import step
from nodeagent.linux import privileges, syscalls

# runsc is then a PID 1, so that all of its processes die with it, and it with this one.
_AS_PID_1 = ("/usr/bin/unshare", "--pid", "--fork", "--kill-child", "--mount-proc")
_OF_RUNSC = syscalls.CLONE_NEWUSER | syscalls.CLONE_NEWNS | syscalls.CLONE_NEWPID


class Namespaces:
    """This makes the user namespace that runsc is root of, and any network namespace for it."""

    def __init__(self, config: RunscConfig) -> None:
        self._config = config
        mapping = "\n".join(f"{inside} {host} 1" for inside, host in config.uids.items())
        with step(Step.CREATE_NAMESPACES):
            made = idmap.new_namespaces(mapping, mapping, with_network=config.has_own_stack)
        self._user, self.network = made[0], made[1] if config.has_own_stack else None

    def move_in(self, runsc: int, request: Build) -> tuple[str, ...]:
        """Enters the namespaces, and returns what to execute there."""
        with step(Step.PREPARE_RUNSC):
            os.mknod(STAGED_RUNSC)  # Its own place may be one that only root can search.
            syscalls.move_mount(runsc, STAGED_RUNSC)
            os.mkdir(STAGED_BUNDLE)
            syscalls.mount(
                "tmpfs", STAGED_BUNDLE, 0, f"size=8m,mode=700,uid={self._config.uids[0]}"
            )
            with open(f"{STAGED_BUNDLE}/config.json", "wb") as file:
                file.write(self._config.config)
        with step(Step.LOAD_FILTER):
            syscalls.seccomp(self._config.filter)
        with step(Step.CREATE_NAMESPACES):
            if self.network is not None:
                syscalls.setns(self.network, syscalls.CLONE_NEWNET)
            syscalls.setns(self._user, syscalls.CLONE_NEWUSER)
            privileges.become(0)
        return (*_AS_PID_1, STAGED_RUNSC, *request.argv[1:])


def forward_port(child: Child, request: ForwardPort, runsc: int) -> None:
    """Runs `runsc port-forward` among the namespaces of a sandbox's runsc, and exits as it does."""
    os.setsid()
    process.raise_oom_score(0)
    with step(Step.ENTER_SANDBOX):
        syscalls.setns(runsc, syscalls.CLONE_NEWNET)
        syscalls.setns(runsc, _OF_RUNSC)
        privileges.become(0)
    nothing = os.open(os.devnull, os.O_RDWR)
    if pid := os.fork():  # Only a child is in the PID namespace that was joined.
        process.close_descriptors()
        os._exit(bool(os.waitpid(pid, 0)[1]))
    child.keep_only([nothing, nothing, nothing, _listen(child)])
    with step(Step.EXECUTE, STAGED_RUNSC):
        os.execve(STAGED_RUNSC, (STAGED_RUNSC, *request.argv), {})


def _listen(child: Child) -> int:
    """Hands over a socket that keeps no name, and returns the only path to it."""
    name = f"{STAGED_BUNDLE}/{os.getpid()}.sock"
    with step(Step.LISTEN, name):
        child.hand_over([socket.create_server(name, family=socket.AF_UNIX).detach()])
        path = os.open(name, os.O_PATH)
        os.unlink(name)
    return path
