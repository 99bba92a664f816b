"""Describes, lists, makes, moves and removes files. `transfers` has their content."""

import contextlib
import posixpath
import stat
from collections.abc import Iterator
from typing import Annotated

import msgspec

from nodeagent.gateway.e2b import connect
from nodeagent.gateway.e2b.envd import Call, absolute
from nodeagent.gateway.e2b.messages import Json, Message, as_text
from nodeagent.gateway.errors import HttpError
from nodeagent.model.errors import NodeagentError, quoted
from nodeagent.model.files import FileInfo, FileKind

MAX_ENTRIES = 50_000
_MAX_PATH_BYTES = 16 * 1024 * 1024
"""This is for all paths of one list together, since each may be long."""

_TYPES = {
    FileKind.FILE: "FILE_TYPE_FILE",
    FileKind.DIRECTORY: "FILE_TYPE_DIRECTORY",
    FileKind.LINK: "FILE_TYPE_SYMLINK",
}
_LETTERS = {FileKind.FILE: "-", FileKind.DIRECTORY: "d", FileKind.LINK: "L"}
_ABSENT = ("ENOENT", "ENOTDIR")


class _Path(Message):
    path: str = ""


class _ListDir(_Path):
    depth: Annotated[int, msgspec.Meta(ge=0, lt=2**32)] = 0


class _Move(Message):
    source: str = ""
    destination: str = ""


async def _stat(call: Call, asked: _Path) -> Json:
    return await _described(call, absolute(asked.path or "~"))


async def _list_dir(call: Call, asked: _ListDir) -> Json:
    path = absolute(asked.path or "~")
    return {"entries": await connect.while_wanted(call, _walk(call, path, asked.depth or 1))}


async def _make_dir(call: Call, asked: _Path) -> Json:
    path, files, found = absolute(asked.path), call.owned.sandbox.files, None
    with _unless_absent():
        found = await files.stat(path, follow=True)
    if found and found.is_directory:
        raise connect.RpcError(409, f"{quoted(path)} already exists", code="already_exists")
    if found:
        raise HttpError(400, f"{quoted(path)} already exists, and is not a directory")
    await files.mkdir(path)
    return await _described(call, path)


async def _move(call: Call, asked: _Move) -> Json:
    destination = absolute(asked.destination, "destination")
    await call.owned.sandbox.files.move(absolute(asked.source, "source"), destination)
    return await _described(call, destination)


async def _remove(call: Call, asked: _Path) -> Json:
    """As in E2B, a path that is not there is no error."""
    with _unless_absent():
        await call.owned.sandbox.files.remove(absolute(asked.path), recursive=True)
    return {}


METHODS = {
    "Stat": connect.unary(_Path, _stat),
    "ListDir": connect.unary(_ListDir, _list_dir),
    "MakeDir": connect.unary(_Path, _make_dir),
    "Move": connect.unary(_Move, _move),
    "Remove": connect.unary(_Path, _remove),
}


async def _walk(call: Call, top: str, depth: int) -> list[Json]:
    """Each directory comes before what is in it. No link beneath the top is followed."""
    files, entries, size = call.owned.sandbox.files, list[Json](), 0
    waiting = list[tuple[str, FileInfo, int]]()

    async def add_content(directory: str, level: int) -> None:
        nonlocal size
        room = MAX_ENTRIES - len(entries) - len(waiting)
        found = await files.list(directory, limit=room + 1)
        size += sum(len(directory) + len(each.name) + len(each.target) for each in found)
        if len(found) > room or size > _MAX_PATH_BYTES:
            problem = f"the list is over {MAX_ENTRIES:,} entries, or their paths over 16Mi"
            raise HttpError(400, f"{problem}; list less at once")
        waiting.extend((posixpath.join(directory, e.name), e, level) for e in reversed(found))

    await add_content(top, 1)
    while waiting:
        path, info, level = waiting.pop()
        entries.append(await _entry(call, path, info))
        if info.is_directory and level < depth:
            with _unless_absent():
                await add_content(path, level + 1)
    return entries


async def _described(call: Call, path: str) -> Json:
    with _unless_absent():
        return {"entry": await _entry(call, path, await call.owned.sandbox.files.stat(path))}
    raise HttpError(404, f"{quoted(path)} does not exist")


async def _entry(call: Call, path: str, info: FileInfo) -> Json:
    """As in E2B, a link has the type of what it leads to, if that is there."""
    kind, of_link = info.kind, {}
    if kind is FileKind.LINK:
        of_link = {"isSymlink": True, "symlinkTarget": as_text(info.target)}
        try:
            kind = (await call.owned.sandbox.files.stat(path, follow=True)).kind
        except NodeagentError as error:
            if "errno" not in error.metadata:
                raise
    return {
        "name": as_text(posixpath.basename(path) or "/"),
        "path": as_text(path),
        "type": _TYPES.get(kind) or _TYPES.get(info.kind, "FILE_TYPE_UNSPECIFIED"),
        "size": str(info.size),
        "mode": info.mode & 0o777,
        "permissions": _LETTERS.get(info.kind, "?") + stat.filemode(info.mode)[1:],
        "owner": call.user,
        "group": call.user,
        "modifiedTime": info.modified,
        **of_link,
    }


@contextlib.contextmanager
def _unless_absent() -> Iterator[None]:
    try:
        yield
    except NodeagentError as error:
        if error.metadata.get("errno") not in _ABSENT:
            raise
