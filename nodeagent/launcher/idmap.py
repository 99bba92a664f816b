"""User namespaces with maps of our choice. One on a mount shows files under another owner."""

import contextlib
import os
import signal
from collections.abc import Iterator

from nodeagent.launcher.namespaces import write_file
from nodeagent.linux import syscalls


def swapping_map(one: int, other: int, last: int) -> str:
    """Swaps two ids and keeps the rest up to `last`: an unmapped id cannot write or be written."""
    low, high = sorted((one, other))
    ranges = [(0, 0, low), (low, high, 1), (low + 1, low + 1, high - low - 1), (high, low, 1)]
    ranges.append((high + 1, high + 1, last - high))
    return "\n".join(dict.fromkeys(f"{a} {b} {count}" for a, b, count in ranges if count > 0))


def last_in_range(uid: int) -> int:
    """Returns the last id of the range in which this user namespace has that uid and gid."""
    ends = []
    for name in ("uid_map", "gid_map"):
        with open(f"/proc/self/{name}") as ranges:
            for first, _, count in (map(int, line.split()) for line in ranges):
                if first <= uid < first + count:
                    ends.append(first + count - 1)
    return min(ends, default=uid)


@contextlib.contextmanager
def swapping_namespace(owner: os.stat_result, uid: int, last: int) -> Iterator[int]:
    """A descriptor of a user namespace in which `owner`'s uid and gid trade places with `uid`."""
    maps = (swapping_map(own, uid, last) for own in (owner.st_uid, owner.st_gid))
    (namespace,) = new_namespaces(*maps)
    try:
        yield namespace
    finally:
        os.close(namespace)


def new_namespaces(uid_map: str, gid_map: str, *, with_network: bool = False) -> list[int]:
    """Descriptors of a user namespace, and perhaps of a network namespace that it owns."""
    # Only a process can make a user namespace, and only one outside it can write such a map.
    child = os.fork()
    if child == 0:
        try:
            syscalls.unshare(syscalls.CLONE_NEWUSER | syscalls.CLONE_NEWNET * with_network)
            os.kill(os.getpid(), signal.SIGSTOP)
        except OSError as error:
            os._exit(error.errno or 1)
        os._exit(1)
    _, status = os.waitpid(child, os.WUNTRACED)
    if not os.WIFSTOPPED(status):
        raise OSError(os.WEXITSTATUS(status), "cannot make a user namespace")
    try:
        write_file(f"/proc/{child}/uid_map", uid_map)
        write_file(f"/proc/{child}/gid_map", gid_map)
        kinds = ["user", "net"] if with_network else ["user"]
        return [os.open(f"/proc/{child}/ns/{kind}", os.O_RDONLY) for kind in kinds]
    finally:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
