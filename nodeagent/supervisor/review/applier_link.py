"""Runs the applier for one job, and passes on what it says."""

import base64
import contextlib
import json
import os
from collections.abc import Awaitable, Callable
from typing import Any

from nodeagent.ipc.applier import Request
from nodeagent.linux import aio, channel
from nodeagent.linux.syscalls import CAP_CHOWN, CAP_DAC_OVERRIDE, CAP_FOWNER
from nodeagent.model.changes import HeldChange
from nodeagent.model.errors import FileError, error_class
from nodeagent.model.files import ChangeKind, FileKind
from nodeagent.model.host_code import why_it_runs
from nodeagent.supervisor import fair_share
from nodeagent.supervisor.processes.interpreter import python_command
from nodeagent.supervisor.review.records import Held
from nodeagent.supervisor.storage.storage import Storage

Send = Callable[[list[HeldChange], bytes], Awaitable[None]]
"""Takes the next changes, or the next piece of a patch."""

_CHUNK = 64 * 1024
_CAPABILITIES = (CAP_CHOWN, CAP_DAC_OVERRIDE, CAP_FOWNER)
"""With these it gets past the modes that the sandbox has set, and keeps each file's owner."""
_KINDS = {"d": FileKind.DIRECTORY, "f": FileKind.FILE, "l": FileKind.LINK}


async def run(storage: Storage, held: Held, request: Request, send: Send | None = None) -> int:
    """Returns how many changes are still held. Cancelling it kills the applier."""
    owner = (await storage.run(held.files.stat)).st_uid
    argv = python_command("nodeagent.applier")
    with contextlib.ExitStack() as ours, contextlib.ExitStack() as theirs:
        output, its_output = channel.pipe(ours, theirs)
        theirs.callback(os.close, its_input := channel.memfd_with(json.dumps(request).encode()))
        streams = [its_input, its_output]
        async with storage.running_tool(argv, held.files, owner, _CAPABILITIES, streams):
            theirs.close()
            return await _relay(output, send)


async def _relay(output: int, send: Send | None) -> int:
    unread = b""
    while True:
        await aio.readable(output)
        if not (data := os.read(output, _CHUNK)):
            raise FileError("the applier was killed; what it had not applied is still held")
        *texts, unread = (unread + data).split(b"\n")
        lines: list[dict[str, Any]] = [*map(json.loads, texts)]
        changes = [_change(*each["change"]) for each in lines if "change" in each]
        patch = b"".join(base64.b64decode(each.get("patch", "")) for each in lines)
        if send and (changes or patch):
            await send(changes, patch)
        for last in lines[-1:]:
            if "error" in last:
                raise error_class(last["reason"])(last["error"])
            if "left" in last:
                return int(last["left"])
        await fair_share.turn()


def _change(path: str, ours: str, theirs: str, is_conflict: bool) -> HeldChange:
    """`ours` and `theirs` are the first letters of the applier's states."""
    kind = _KINDS.get(ours or theirs, FileKind.OTHER)
    if not ours:
        return HeldChange(path, ChangeKind.DELETED, kind, is_conflict)
    why = "" if kind is FileKind.DIRECTORY else why_it_runs(path)
    change = ChangeKind.MODIFIED if theirs else ChangeKind.ADDED
    return HeldChange(path, change, kind, is_conflict, why)
