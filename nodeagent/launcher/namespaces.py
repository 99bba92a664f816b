"""Making and joining namespaces."""

import os

from nodeagent.ipc.launcher import Step
from nodeagent.launcher.steps import step
from nodeagent.linux import syscalls


def write_file(path: str, text: str) -> None:
    """In one write, as the kernel's control files need."""
    fd = os.open(path, os.O_WRONLY)
    try:
        os.write(fd, text.encode())
    finally:
        os.close(fd)


def unshare_for_launcher() -> None:
    """Makes the next child a PID 1.

    An ordinary user first takes a user namespace, and from then on the launcher works as it does
    for root, but for having one uid.
    """
    with step(Step.CREATE_NAMESPACES):
        unshare_user_unless_root()
        syscalls.unshare(syscalls.CLONE_NEWPID)


def unshare_user_unless_root() -> None:
    uid, gid = os.geteuid(), os.getegid()
    if uid != 0:
        syscalls.unshare(syscalls.CLONE_NEWUSER)
        write_file("/proc/self/setgroups", "deny")
        write_file("/proc/self/uid_map", f"{uid} {uid} 1")
        write_file("/proc/self/gid_map", f"{gid} {gid} 1")


def unshare_mounts() -> None:
    with step(Step.CREATE_NAMESPACES):
        syscalls.unshare(syscalls.CLONE_NEWNS)
        # Nothing mounted here reaches the host, and what the host unmounts is not held here.
        syscalls.mount("none", "/", syscalls.MS_REC | syscalls.MS_SLAVE)


def unshare_network() -> None:
    with step(Step.CREATE_NAMESPACES):
        syscalls.unshare(syscalls.CLONE_NEWNET)


def join_network(pidfd: int) -> None:
    """Needs the launcher's privileges: the sandbox's user namespace does not own its network."""
    with step(Step.ENTER_SANDBOX):
        syscalls.setns(pidfd, syscalls.CLONE_NEWNET)
