"""Writes the differences between two files as a patch in git's format."""

import base64
import difflib
import functools
import hashlib
import os
import re
import signal
import stat
import string
import zlib
from collections.abc import Iterator
from typing import NamedTuple

from nodeagent.packer.comparing import have_same_content
from nodeagent.packer.walking import File

MAX_TEXT, MAX_BINARY = 4 << 20, 64 << 20
"""A file over the first counts as binary. A patch has no content of one over the second."""
_MATCHING_SECONDS = 1
"""Crafted lines can keep difflib busy for hours. After this long, all lines count as replaced."""
_LINK_MODE = b"120000"
_LENGTHS = (string.ascii_uppercase + string.ascii_lowercase).encode()
"""Each line of a binary hunk starts with the letter for the number of bytes that it holds."""


class _Side(NamedTuple):
    """A side is a file or a link as git sees it. One that is binary has no lines."""

    mode: bytes
    lines: list[bytes] | None
    content: bytes | None


def patch(name: str, before: File | None, now: File | None, *, binary: bool) -> Iterator[bytes]:
    """Like git, it passes over directories and named pipes, and over all modes but execution."""
    most = MAX_BINARY if binary else MAX_TEXT
    old, new = _side(before, most), _side(now, most)
    section = functools.partial(_section, _quoted(f"a/{name}"), _quoted(f"b/{name}"), binary)
    if old and new and (old.mode == _LINK_MODE) != (new.mode == _LINK_MODE):
        yield from section(old, None, has_changed=True)
        yield from section(None, new, has_changed=True)
    elif old and new and before and now:
        is_binary = old.lines is None or new.lines is None
        has_changed = not have_same_content(before, now) if is_binary else old.lines != new.lines
        if has_changed or old.mode != new.mode:
            yield from section(old, new, has_changed=has_changed)
    elif old or new:
        yield from section(old, new, has_changed=True)


def _section(
    a: bytes, b: bytes, binary: bool, old: _Side | None, new: _Side | None, *, has_changed: bool
) -> Iterator[bytes]:
    yield b"diff --git %s %s\n" % (a, b)
    if old and new and old.mode != new.mode:
        yield b"old mode %s\nnew mode %s\n" % (old.mode, new.mode)
    elif old and not new:
        yield b"deleted file mode %s\n" % old.mode
    elif new and not old:
        yield b"new file mode %s\n" % new.mode
    names = a if old else b"/dev/null", b if new else b"/dev/null"
    old_lines, new_lines = old.lines if old else [], new.lines if new else []
    if not has_changed or old_lines == new_lines == []:
        return
    if old_lines is None or new_lines is None:
        contents = [each.content if each else b"" for each in (old, new)]
        if binary and contents[0] is not None and contents[1] is not None:
            yield b"index %s..%s\nGIT binary patch\n" % (_object_id(old), _object_id(new))
            yield from _literal(contents[1])
        else:
            yield b"Binary files %s and %s differ\n" % names
        return
    yield b"--- %s\n+++ %s\n" % names
    for line in _hunks(old_lines, new_lines):
        yield line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n"


def _hunks(old: list[bytes], new: list[bytes]) -> list[bytes]:
    def give_up(*_: object) -> None:
        raise TimeoutError

    signal.signal(signal.SIGVTALRM, give_up)
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, _MATCHING_SECONDS)
        lines = [*difflib.diff_bytes(difflib.unified_diff, old, new)][2:]
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    except TimeoutError:
        head = b"@@ -%d,%d +%d,%d @@\n" % (bool(old), len(old), bool(new), len(new))
        return [head, *(b"-" + line for line in old), *(b"+" + line for line in new)]
    return lines


def _object_id(side: _Side | None) -> bytes:
    """git applies a binary hunk only to the content that has this id."""
    if not side or side.content is None:
        return b"0" * 40
    blob = b"blob %d\0%s" % (len(side.content), side.content)
    return hashlib.sha1(blob, usedforsecurity=False).hexdigest().encode()


def _literal(content: bytes) -> Iterator[bytes]:
    yield b"literal %d\n" % len(content)
    packed = zlib.compress(content, 1)
    for start in range(0, len(packed), len(_LENGTHS)):
        piece = packed[start : start + len(_LENGTHS)]
        yield b"%c%s\n" % (_LENGTHS[len(piece) - 1], base64.b85encode(piece, pad=True))
    yield b"\n"


def _side(file: File | None, most: int) -> _Side | None:
    if file and file.kind == stat.S_IFLNK:
        return _Side(_LINK_MODE, _lines(target := os.fsencode(file.target())), target)
    if not file or file.kind != stat.S_IFREG:
        return None
    mode = b"100755" if file.status.st_mode & stat.S_IXUSR else b"100644"
    if file.status.st_size > most:
        return _Side(mode, None, None)
    with file.opened() as fd:
        content = os.pread(fd, file.status.st_size, 0)
    is_text = len(content) <= MAX_TEXT and b"\0" not in content
    return _Side(mode, _lines(content) if is_text else None, content)


def _lines(content: bytes) -> list[bytes]:
    """`splitlines` would also split at a carriage return."""
    return re.findall(rb"[^\n]*\n|[^\n]+", content)


def _quoted(name: str) -> bytes:
    raw = os.fsencode(name)
    escaped = re.sub(rb'[^ -~]|["\\]', lambda found: b"\\%03o" % found[0][0], raw)
    return b'"%s"' % escaped if escaped != raw or b" " in raw else raw
