"""Does the `Request` that arrives on standard input, and answers on standard output."""

import base64
import contextlib
import json
import os
import sys
from pathlib import Path

from nodeagent.applier import applying, settling
from nodeagent.applier.comparing import Entry, as_seen, compare, visits
from nodeagent.applier.states import ABSENT
from nodeagent.ipc.applier import APPLYING, Job, Request
from nodeagent.ipc.launcher import HELD_UPPER
from nodeagent.linux import syscalls
from nodeagent.model.errors import FileError, NodeagentError, quoted
from nodeagent.packer.walking import reading
from nodeagent.unpacker.reporting import BadArchiveError

_PIECE = 48 * 1024


def _say(**line: object) -> None:
    print(json.dumps(line))


def _list(changes: list[Entry]) -> None:
    for each in changes:
        _say(change=[each.path, each.ours[:1], each.theirs[:1], each.is_conflict])


def _patch(upper: int, host: int, changes: list[Entry], binary: bool) -> None:
    from nodeagent.packer import patches  # Only this job needs difflib.

    by_path = {each.path: each for each in changes}
    for visit in visits(upper, host):
        if entry := by_path.get(visit.path):
            now = None if entry.ours == ABSENT else as_seen(visit.now)
            with reading(visit.path), contextlib.suppress(FileNotFoundError):
                text = b"".join(patches.patch(visit.path, visit.before, now, binary=binary))
                for start in range(0, len(text), _PIECE):
                    _say(patch=base64.b64encode(text[start : start + _PIECE]).decode())


def _work(request: Request) -> int:
    """Returns how many changes are left."""
    upper = os.open(HELD_UPPER, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        flags = os.O_RDONLY | os.O_DIRECTORY
        host = syscalls.openat2(request.workspace, flags, syscalls.RESOLVE_NO_SYMLINKS)
    except OSError as error:
        raise FileError(f"cannot open {quoted(request.workspace)}: {error.strerror}") from None

    def compared() -> list[Entry]:
        bases, is_settled = settling.load_bases(request.started_ns)
        return compare(upper, host, bases, None if is_settled else request.started_ns)

    entries = compared()
    if request.job == Job.LIST:
        _list(applying.beneath(entries, request.paths))
    elif request.job == Job.PATCH:
        _patch(upper, host, applying.beneath(entries, request.paths), request.binary)
    else:
        if (marker := Path(APPLYING)).exists():
            applying.remove_unfinished(host, entries)
        if request.job == Job.APPLY:
            chosen = applying.choose(entries, request.paths, request.conflicts)
            # First, or its own writes would pass for edits.
            settling.store_bases(entries, request.started_ns)
            marker.touch()
            syscalls.clear_write_errors(host)
            applying.apply(upper, host, chosen)
            syscalls.syncfs(host)
            _list(chosen)
            entries = compared()
        settling.settle(upper, entries, request.started_ns)
        marker.unlink(missing_ok=True)
    return sum(each.is_change for each in entries)


os.umask(0o077)
try:
    _say(left=_work(Request(*json.load(sys.stdin))))
except NodeagentError as failure:
    _say(error=failure.message, reason=failure.reason)
except (BadArchiveError, OSError) as failure:
    _say(error=f"the held changes cannot be read: {failure}", reason=FileError.reason)
except MemoryError:
    _say(error="the held changes have too many names", reason=FileError.reason)
