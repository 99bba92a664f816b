"""Reads the file of a secret, and checks that a value can stand in a header."""

import os
import re

MAX_BYTES = 16 * 1024
ONE_LINE = "one line, of 1 to 16Ki bytes"


def read_file(path: str, most: int = 2 * MAX_BYTES) -> bytes:
    fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        return os.read(fd, most)
    finally:
        os.close(fd)


def one_line(data: bytes) -> bytes | None:
    """Returns the value without what editors put around it, or None if it is not `ONE_LINE`."""
    value = data.removeprefix(b"\xef\xbb\xbf").strip()
    is_fit = 0 < len(value) <= MAX_BYTES and not re.search(rb"[\x00-\x1f\x7f]", value)
    return value if is_fit else None
