"""From a child of the launcher to gVisor's runsc, as root of a user namespace of its own."""

import os
import socket

import msgspec

from nodeagent.ipc.launcher import (
    RUNSC_HELPERS,
    STAGE,
    STAGED_BUNDLE,
    STAGED_RUNSC,
    ForwardPort,
    RunscConfig,
    Source,
    Step,
)
from nodeagent.launcher import idmap, mounts, process
from nodeagent.launcher.child import Child
from nodeagent.launcher.steps import step
from nodeagent.linux import privileges, syscalls

# runsc is then a PID 1, so that all of its processes die with it, and it with this one.
_AS_PID_1 = ("/usr/bin/unshare", "--pid", "--fork", "--kill-child", "--mount-proc")
_OF_RUNSC = syscalls.CLONE_NEWUSER | syscalls.CLONE_NEWNS | syscalls.CLONE_NEWPID


def detach_programs(path: str, config: RunscConfig) -> dict[str, int]:
    """Returns them by their places on the stage. Their own may be one that only root can search."""
    paths = {STAGED_RUNSC: path}
    if config.helpers:
        paths[f"{STAGE}/{RUNSC_HELPERS}"] = config.helpers
    return {at: mounts.detach(Source(each, writable=False), None) for at, each in paths.items()}


class Namespaces:
    """This makes the user namespace that runsc is root of, and any network namespace for it."""

    def __init__(self, config: RunscConfig) -> None:
        self._config = config
        mapping = "\n".join(f"{inside} {host} 1" for inside, host in config.uids.items())
        with step(Step.CREATE_NAMESPACES):
            made = idmap.new_namespaces(mapping, mapping, with_network=config.has_own_stack)
        self._user, self.network = made[0], made[1] if config.has_own_stack else None

    def move_in(
        self, programs: dict[str, int], argv: tuple[str, ...], mount_points: dict[str, str]
    ) -> tuple[str, ...]:
        """Enters the namespaces, and returns what to execute there."""
        with step(Step.PREPARE_RUNSC):
            for path, tree in programs.items():
                mounts.attach(tree, path)
            os.mkdir(STAGED_BUNDLE)
            syscalls.mount(
                "tmpfs", STAGED_BUNDLE, 0, f"size=8m,mode=700,uid={self._config.uids[0]}"
            )
            with open(f"{STAGED_BUNDLE}/config.json", "wb") as file:
                file.write(_filled_in(self._config.config, mount_points))
        with step(Step.LOAD_FILTER):
            syscalls.seccomp(self._config.filter)
        with step(Step.CREATE_NAMESPACES):
            if self.network is not None:
                syscalls.setns(self.network, syscalls.CLONE_NEWNET)
            syscalls.setns(self._user, syscalls.CLONE_NEWUSER)
            privileges.become(0)
        return (*_AS_PID_1, STAGED_RUNSC, *argv[1:])


def _filled_in(config: bytes, mount_points: dict[str, str]) -> bytes:
    decoded = msgspec.json.decode(config)
    for mount in decoded["mounts"]:
        mount["destination"] = mount_points.get(mount["destination"], mount["destination"])
    return msgspec.json.encode(decoded)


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
