"""User namespaces for idmapped mounts, which show files under another owner without a chown."""

import contextlib
import os
import signal
from collections.abc import Iterator

from nodeagent.launcher.namespaces import write_file
from nodeagent.linux import syscalls


def swapping_map(one: int, other: int) -> str:
    """Swaps two ids and keeps those below them, since no file of an unmapped id is writable."""
    low, high = sorted((one, other))
    ranges = [(0, 0, low), (low, high, 1), (low + 1, low + 1, high - low - 1), (high, low, 1)]
    return "\n".join(dict.fromkeys(f"{a} {b} {count}" for a, b, count in ranges if count > 0))


@contextlib.contextmanager
def swapping_namespace(owner: os.stat_result, uid: int) -> Iterator[int]:
    """A descriptor of a user namespace in which `owner`'s uid and gid trade places with `uid`."""
    # Only a process can make a user namespace, and only one outside it can write such a map.
    child = os.fork()
    if child == 0:
        try:
            syscalls.unshare(syscalls.CLONE_NEWUSER)
            os.kill(os.getpid(), signal.SIGSTOP)
        except OSError as error:
            os._exit(error.errno or 1)
        os._exit(1)
    _, status = os.waitpid(child, os.WUNTRACED)
    if not os.WIFSTOPPED(status):
        raise OSError(os.WEXITSTATUS(status), "cannot make a user namespace")
    try:
        write_file(f"/proc/{child}/uid_map", swapping_map(owner.st_uid, uid))
        write_file(f"/proc/{child}/gid_map", swapping_map(owner.st_gid, uid))
        namespace = os.open(f"/proc/{child}/ns/user", os.O_RDONLY)
    finally:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
    try:
        yield namespace
    finally:
        os.close(namespace)
