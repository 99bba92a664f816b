"""The handles for files: those of a sandbox, of an agent's workspace, or of a session's home."""

import builtins
import contextlib
from collections.abc import AsyncGenerator

from nodeagent.client import calls, uploads
from nodeagent.client.asynchronous import transport
from nodeagent.client.asynchronous.connection import AsyncConnection
from nodeagent.client.asynchronous.transport import Content
from nodeagent.client.calls import FilePath, name_fields
from nodeagent.client.placement import ToAgent, ToSandbox
from nodeagent.client.results import MAX_OUTPUT
from nodeagent.model.errors import FileError, InvalidInputError, NotFoundError
from nodeagent.model.files import FileInfo
from nodeagent.model.snapshots import SnapshotInfo
from nodeagent.model.wire import from_message, from_raw_names
from nodeagent.v1 import file_pb2 as pb
from nodeagent.v1 import snapshot_pb2

_PAGE_SIZE = 10_000


class AsyncFiles:
    """A files handle reads and changes single files, as the user that owns them.

    A sandbox's `files`, a session's `home` and a client's `workspace` are such handles. A relative
    path starts at the sandbox's working directory, the home or the workspace. A missing path raises
    `NotFoundError`, a forbidden one `FileAccessError`, a directory in the place of a file
    `IsDirectoryError`, and any other failure of a file `FileError`.
    """

    def __init__(
        self, connection: AsyncConnection, route: ToSandbox | ToAgent, **place: str
    ) -> None:
        self._connection = connection
        self._route = route
        self._place = place

    async def read(self, path: FilePath, max_size: int = MAX_OUTPUT) -> bytes:
        """Returns a file's content.

        It raises `InvalidInputError` for a file of more than `max_size` bytes, which is 256Mi
        unless given. Use `stream` for those.
        """
        content = bytearray()
        async with contextlib.aclosing(self.stream(path)) as pieces:
            async for piece in pieces:
                content += piece
                if len(content) > max_size:
                    raise InvalidInputError(f"is over {max_size} bytes; use stream", field="path")
        return bytes(content)

    async def stream(self, path: FilePath) -> AsyncGenerator[bytes]:
        """Yields a file's content in pieces."""
        request = calls.request(pb.ReadFileRequest, **self._at(path))
        responses = self._connection.stream(self._route, lambda api: api.file.ReadFile, request)
        async with contextlib.aclosing(responses):
            async for response in responses:
                if response.data:
                    yield response.data

    async def write(self, path: FilePath, data: Content, mode: int | None = None) -> None:
        """Writes a file, whole or not at all, and makes any missing parents.

        `data` is bytes, text, an open file, or an iterable of pieces. Unless `mode` is given, a
        file that is replaced keeps its own, and a new one gets 0o644.
        """
        target = calls.request(pb.WriteTarget, **self._at(path), mode=mode)
        if (small := calls.in_one_piece(data)) is not None:
            request = pb.WriteFileRequest(target=target, data=small, last=True)
            await self._connection.call(self._route, lambda api: api.write_small_file, request)
        else:
            requests = uploads.write_requests(target, transport.for_a_thread(data))
            await self._connection.upload(self._route, lambda api: api.file.WriteFile, requests)

    async def stat(self, path: FilePath, *, follow: bool = False) -> FileInfo:
        """Describes a path. With `follow`, a link is described by what it leads to."""
        request = calls.request(pb.StatFileRequest, **self._at(path), follow=follow)
        response = await self._connection.call(self._route, lambda api: api.file.StatFile, request)
        return from_raw_names(FileInfo, response.file, "name", "target")

    async def exists(self, path: FilePath) -> bool:
        """Says whether there is such a path. A link counts, wherever it leads."""
        try:
            await self.stat(path)
        except (NotFoundError, FileError) as error:
            # Without an errno, it is the sandbox or the agent that is missing.
            if error.metadata.get("errno") not in ("ENOENT", "ENOTDIR"):
                raise
            return False
        return True

    async def list(
        self, path: FilePath = ".", *, limit: int | None = None
    ) -> builtins.list[FileInfo]:
        """Lists a directory, by name. With `limit`, it stops after that many entries."""
        if limit is not None and not (isinstance(limit, int) and limit >= 0):
            raise InvalidInputError("must be a whole number, 0 or more", field="limit")
        request = calls.request(pb.ListFilesRequest, **self._at(path))
        found: builtins.list[FileInfo] = []
        while True:
            if limit is not None:
                request.page_size = min(limit - len(found), _PAGE_SIZE) or 1
            page = await self._connection.call(self._route, lambda api: api.file.ListFiles, request)
            found += [from_raw_names(FileInfo, each, "name", "target") for each in page.files]
            if not page.next_page_token or (limit is not None and len(found) >= limit):
                return found[:limit]
            request.page_token = page.next_page_token

    async def mkdir(self, path: FilePath) -> None:
        """Makes a directory and any missing parents. One that is already there is no error."""
        request = calls.request(pb.MakeDirectoryRequest, **self._at(path))
        await self._connection.call(self._route, lambda api: api.file.MakeDirectory, request)

    async def move(self, path: FilePath, destination: FilePath) -> None:
        """Gives a file or a directory another path. A file that is there already is replaced."""
        fields = self._at(path) | name_fields("destination", destination)
        request = calls.request(pb.MoveFileRequest, **fields)
        await self._connection.call(self._route, lambda api: api.file.MoveFile, request)

    async def remove(self, path: FilePath, *, recursive: bool = False) -> None:
        """Removes a file, a link or an empty directory. `recursive` removes a whole tree."""
        request = calls.request(pb.RemoveFileRequest, **self._at(path), recursive=recursive)
        await self._connection.call(self._route, lambda api: api.file.RemoveFile, request)

    def _at(self, path: FilePath) -> dict[str, object]:
        for field, name in self._place.items():
            if not name:  # The node would take a session with no name for the workspace.
                raise InvalidInputError("is missing", field=field)
        return {**self._place, **name_fields("path", path)}


class AsyncWorkspace(AsyncFiles):
    """A workspace handle has the calls of a files handle for an agent's workspace, and two more.

    A client's `workspace` returns one. None of its calls needs a live sandbox.
    """

    def __init__(self, connection: AsyncConnection, agent: str) -> None:
        super().__init__(connection, ToAgent(agent), agent=agent)

    async def snapshot(self, name: str, *, keep: float | str | None = None) -> SnapshotInfo:
        """Saves a whole copy of the workspace, or raises `InUseError` if a sandbox is using it.

        `keep` is as in a sandbox's `snapshot`.
        """
        kind, kept = snapshot_pb2.SnapshotWorkspaceRequest, calls.duration(keep, "keep")
        request = calls.request(kind, **self._place, name=name, keep=kept)
        response = await self._connection.call(
            self._route, lambda api: api.snapshot.SnapshotWorkspace, request
        )
        return from_message(SnapshotInfo, response.snapshot)

    async def restore(self, name: str) -> None:
        """Replaces the workspace with a snapshot's, or raises `InUseError` if it is in use."""
        request = calls.request(snapshot_pb2.RestoreWorkspaceRequest, **self._place, name=name)
        await self._connection.call(self._route, lambda api: api.snapshot.RestoreWorkspace, request)
