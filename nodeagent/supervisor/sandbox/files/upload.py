"""Writes a caller's file, or the tree in a tar archive, into a sandbox."""

import errno
import os
from collections.abc import AsyncIterator

import msgspec

from nodeagent.model import archives
from nodeagent.supervisor.sandbox.files.session import FileSession, explained
from nodeagent.supervisor.sandbox.files.unpacking import Unpacker
from nodeagent.supervisor.sandbox.files.writing import Source, Writer

DEFAULT_MODE = 0o644


class Target(msgspec.Struct, frozen=True):
    """A target says where an upload goes. `UploadTarget` in the proto describes each field."""

    path: str
    name: str = ""
    directory: bool = False
    mode: int = DEFAULT_MODE
    modified: int | None = None


async def upload(session: FileSession, target: Target, data: AsyncIterator[bytes]) -> None:
    """If `data` raises, the file that was being written is discarded."""

    async def next_chunk() -> bytes | None:
        return await anext(data, None)

    def write() -> None:
        writer = Writer(session.calls, allows_unnamed=session.allows_unnamed_files)
        source = Source(lambda: session.wait_for(next_chunk()))
        path = _place_for(target, session.bases.absolute(target.path), writer)
        if target.directory:
            is_new = not writer.is_directory(path)
            writer.make_directories(path)
            Unpacker(writer, path, is_new=is_new).unpack(source)
        else:
            writer.write_file(path, source, target.mode, target.modified)

    with explained("write", target.path):
        await session.run(write)


def _place_for(target: Target, path: bytes, writer: Writer) -> bytes:
    """Returns the path that is to be written, and makes the directories that lead to it."""
    if path.endswith(b"/"):
        writer.make_directories(path)
    if target.name and writer.is_directory(path):
        path = os.path.join(path, archives.as_bytes(target.name))
    if not target.directory and writer.is_directory(path):
        raise OSError(errno.EISDIR, "it is a directory")
    writer.make_directories(os.path.dirname(path))
    return path
