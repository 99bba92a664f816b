"""Reads that the kernel answers from memory, made without letting go of the interpreter's lock.

Each of Python's own calls lets go of it. While another thread computes, it then takes milliseconds
to get back, so a poll of 500 files would hold up the event loop for seconds.
"""

import ctypes
import os

_libc = ctypes.PyDLL(None)
_access, _open, _read, _close = _libc.access, _libc.open, _libc.read, _libc.close
_read.argtypes, _read.restype = (ctypes.c_int, ctypes.c_char_p, ctypes.c_size_t), ctypes.c_ssize_t
_Line = ctypes.c_char * 128


def exists(path: bytes) -> bool:
    return not _access(path, os.F_OK)


def first_line(path: bytes) -> bytes | None:
    """Returns the short first line of a file of the kernel's, or None if it cannot be read."""
    if (fd := _open(path, os.O_RDONLY | os.O_CLOEXEC)) < 0:
        return None
    size = _read(fd, line := _Line(), len(line))
    _close(fd)
    return line.raw[:size].partition(b"\n")[0] if size > 0 else None
