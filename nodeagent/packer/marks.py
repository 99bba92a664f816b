"""Reads the attributes by which an overlay marks a directory of an upper layer."""

import errno
import os
import socket
from collections.abc import Callable

_MARKS = ("opaque", "redirect")


def is_marked(directory: int, namespace: str = "user") -> bool:
    for mark in _MARKS:
        try:
            os.getxattr(directory, f"{namespace}.overlay.{mark}")
        except OSError as error:
            if error.errno not in (errno.ENODATA, errno.EOPNOTSUPP):
                raise
        else:
            return True
    return False


def start_trusted_reader() -> Callable[[int], bool]:
    """Returns `is_marked` for root's overlays, whose marks only CAP_SYS_ADMIN can read.

    A child keeps that capability and does nothing else, so that the walk can do without it.
    """
    ours, theirs = socket.socketpair()
    if os.fork() == 0:
        try:
            ours.close()
            while fds := socket.recv_fds(theirs, 1, 1)[1]:
                theirs.send(b"%d" % is_marked(fds[0], "trusted"))
                os.close(fds[0])
        finally:
            os._exit(0)
    theirs.close()

    def ask(directory: int) -> bool:
        socket.send_fds(ours, [b"?"], [directory])
        if not (answer := ours.recv(1)):
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return answer == b"1"

    return ask
