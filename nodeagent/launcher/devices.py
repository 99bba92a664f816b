"""Lays out /dev and /sys for a sandbox that has the node's kernel. gVisor makes its own."""

import os

from nodeagent.ipc.launcher import MAX_TERMINALS, STAGED_ROOT, Step
from nodeagent.launcher import mounts
from nodeagent.launcher.steps import step
from nodeagent.linux import syscalls

_DEV, _SYS = f"{STAGED_ROOT}/dev", f"{STAGED_ROOT}/sys"
_DEVICES = ("null", "zero", "full", "random", "urandom", "tty")
_LINKS = {
    "stdin": "/proc/self/fd/0",
    "stdout": "/proc/self/fd/1",
    "stderr": "/proc/self/fd/2",
    "fd": "/proc/self/fd",
    "core": "/proc/kcore",
    "ptmx": "pts/ptmx",
}
_SAFE = syscalls.MS_NOSUID | syscalls.MS_NODEV


def mount_dev() -> None:
    """Its devices and terminals are the only mounts of a sandbox in which a device works."""
    with step(Step.LAY_OUT_DEV):
        syscalls.mount("tmpfs", _DEV, _SAFE, "size=64k,mode=755")
        for name in _DEVICES:
            os.mknod(f"{_DEV}/{name}")
            syscalls.bind(f"/dev/{name}", f"{_DEV}/{name}")
        for name, target in _LINKS.items():
            os.symlink(target, f"{_DEV}/{name}")
        os.mkdir(f"{_DEV}/shm")
        os.mkdir(f"{_DEV}/pts")
        # Every devpts draws on one pool of the kernel, so each has a limit.
        options = f"newinstance,ptmxmode=0666,mode=620,max={MAX_TERMINALS}"
        syscalls.mount("devpts", f"{_DEV}/pts", syscalls.MS_NOEXEC, options)
        mounts.restrict(_DEV, syscalls.MOUNT_ATTR_NOSUID)
        mounts.restrict(_DEV, mounts.READ_ONLY, recursive=False)


def mount_sys(parts: dict[str, str]) -> None:
    """`parts` has the node's paths by their place beneath /sys."""
    with step(Step.LAY_OUT_SYS, "a tmpfs"):
        syscalls.mount("tmpfs", _SYS, _SAFE, "size=64k,mode=755")
        points = mounts.MountPoints(_SYS)
        for place, path in parts.items():
            with step(Step.LAY_OUT_SYS, path):
                syscalls.bind(path, points.make(f"/{place}", is_file=os.path.isfile(path)))
        mounts.restrict(_SYS, mounts.READ_ONLY)
