"""Implements FileService. proto/nodeagent/v1/file.proto has each call's contract."""

import contextlib
import functools
from collections.abc import AsyncIterator, Callable
from typing import TypeVar

from nodeagent.model import archives
from nodeagent.model.errors import InvalidInputError
from nodeagent.model.wire import with_raw_names
from nodeagent.supervisor.agent_data.files import KeptFiles, Place
from nodeagent.supervisor.api import requests as read
from nodeagent.supervisor.api import subjects
from nodeagent.supervisor.api.callers import Context, actor
from nodeagent.supervisor.api.permissions import LAUNCH
from nodeagent.supervisor.api.rpc import Service, rpc
from nodeagent.supervisor.audit.team_quotas import TO_FINISH, TO_START
from nodeagent.supervisor.images.unpacker_link import Grant
from nodeagent.supervisor.sandbox.files.operations import MAX_PAGE, FileOperations
from nodeagent.supervisor.sandbox.files.session import FileSession
from nodeagent.supervisor.sandbox.files.writing import Source
from nodeagent.supervisor.snapshots.hibernation import Hibernation
from nodeagent.v1 import file_pb2 as pb
from nodeagent.v1.file_pb2_grpc import FileServiceServicer

T = TypeVar("T")

_BLOCK = 4096

_Request = (
    pb.ReadFileRequest
    | pb.WriteTarget
    | pb.StatFileRequest
    | pb.ListFilesRequest
    | pb.MakeDirectoryRequest
    | pb.MoveFileRequest
    | pb.RemoveFileRequest
)


class FileService(FileServiceServicer, Service):
    """This service reads and changes single files, in a sandbox or on the volume."""

    descriptor = pb.DESCRIPTOR.services_by_name["FileService"]

    def __init__(self, sandboxes: Hibernation, kept: KeptFiles) -> None:
        self._sandboxes = sandboxes
        self._kept = kept

    @rpc(pb.ReadFileRequest, needs=LAUNCH, subject=subjects.place, audit_quotas=TO_FINISH)
    async def ReadFile(self, request: pb.ReadFileRequest, context: Context) -> None:
        path, is_last = read.sandbox_path(request), False
        async with self._session(request, "read", path) as (session, _):
            pieces = FileOperations(session).read(path)
            while not is_last:
                data, is_last = await session.run(functools.partial(next, pieces))
                await context.write(pb.ReadFileResponse(data=data))

    @rpc(
        pb.WriteFileRequest,
        needs=LAUNCH,
        subject=lambda first: subjects.place(first.target),
        audit_quotas=TO_START,
    )
    async def WriteFile(
        self, request_iterator: AsyncIterator[pb.WriteFileRequest], context: Context
    ) -> pb.WriteFileResponse:
        first = await read.first(request_iterator, "target")
        path, mode = read.sandbox_path(first.target), read.file_mode(first.target)
        chunks, size = read.upload_data(first, request_iterator), _room_for(path)

        async def next_chunk() -> bytes | None:
            nonlocal size
            if (chunk := await anext(chunks, None)) is not None and grant:
                await grant(size := size + len(chunk))
            return chunk

        async with self._session(first.target, "write", path, changes=True) as (session, grant):
            ready = [await next_chunk(), *[None] * first.last]  # These need no trip to the loop.
            source = Source(lambda: ready.pop(0) if ready else session.wait_for(next_chunk()))
            await session.run(lambda: FileOperations(session).write(path, source, mode))
        return pb.WriteFileResponse()

    @rpc(pb.StatFileRequest, needs=LAUNCH, subject=subjects.place, audit_quotas=TO_FINISH)
    async def StatFile(self, request: pb.StatFileRequest, context: Context) -> pb.StatFileResponse:
        path = read.sandbox_path(request)
        info = await self._run(request, "stat", path, lambda f: f.stat(path, follow=request.follow))
        return pb.StatFileResponse(file=with_raw_names(pb.FileInfo, info, "name", "target"))

    @rpc(pb.ListFilesRequest, needs=LAUNCH, subject=subjects.place, audit_quotas=TO_FINISH)
    async def ListFiles(
        self, request: pb.ListFilesRequest, context: Context
    ) -> pb.ListFilesResponse:
        path, most = read.sandbox_path(request), min(request.page_size or MAX_PAGE, MAX_PAGE)
        try:
            after = bytes.fromhex(request.page_token)
        except ValueError:
            raise InvalidInputError("is not one that a page gave", field="page_token") from None

        def page(files: FileOperations) -> pb.ListFilesResponse:
            found, last = files.list(path, after, most)
            messages = (with_raw_names(pb.FileInfo, each, "name", "target") for each in found)
            return pb.ListFilesResponse(files=messages, next_page_token=last.hex())

        return await self._run(request, "list", path, page)

    @rpc(pb.MakeDirectoryRequest, needs=LAUNCH, subject=subjects.place, audit_quotas=TO_START)
    async def MakeDirectory(
        self, request: pb.MakeDirectoryRequest, context: Context
    ) -> pb.MakeDirectoryResponse:
        path = read.sandbox_path(request)
        async with self._session(request, "mkdir", path, changes=True) as (session, grant):
            if grant:
                await grant(_room_for(path))
            await session.run(lambda: FileOperations(session).make_directory(path))
        return pb.MakeDirectoryResponse()

    @rpc(pb.MoveFileRequest, needs=LAUNCH, subject=subjects.place, audit_quotas=TO_START)
    async def MoveFile(self, request: pb.MoveFileRequest, context: Context) -> pb.MoveFileResponse:
        path, to = read.sandbox_path(request), read.sandbox_path(request, "destination")
        entering = self._session(request, "move", path, changes=True, to=read.for_trail(to))
        async with entering as (session, grant):
            if grant and "/" in to:
                await grant(_room_for(to))
            await session.run(lambda: FileOperations(session).move(path, to))
        return pb.MoveFileResponse()

    @rpc(pb.RemoveFileRequest, needs=LAUNCH, subject=subjects.place, audit_quotas=TO_FINISH)
    async def RemoveFile(
        self, request: pb.RemoveFileRequest, context: Context
    ) -> pb.RemoveFileResponse:
        path, recursive = read.sandbox_path(request), request.recursive
        async with self._session(request, "remove", path, changes=True) as (session, _):
            await session.run(lambda: FileOperations(session).remove(path, recursive=recursive))
        return pb.RemoveFileResponse()

    async def _run(
        self, request: _Request, call: str, path: str, work: Callable[[FileOperations], T]
    ) -> T:
        async with self._session(request, call, path) as (session, _):
            return await session.run(lambda: work(FileOperations(session)))

    @contextlib.asynccontextmanager
    async def _session(
        self, request: _Request, call: str, path: str, *, changes: bool = False, to: str = ""
    ) -> AsyncIterator[tuple[FileSession, Grant | None]]:
        """A sandbox has its own limits, so only a call on the volume must be granted room."""
        purpose = {"file": call, "path": read.for_trail(path)} | ({"to": to} if to else {})
        if request.id and (request.agent or request.session):
            raise InvalidInputError("names a sandbox, so name no agent or session", field="id")
        if request.id:
            sandbox = await self._sandboxes.awake(request.id, actor())
            async with sandbox.file_session(actor(), keeps=True, **purpose) as session:
                yield session, None
            return
        agent = read.name(request.agent, "agent")
        place = Place(agent, read.name(request.session, "session", required=False))
        async with self._kept.session(place, actor(), changes=changes, **purpose) as opened:
            yield opened


def _room_for(path: str) -> int:
    """Counts a block for each of its parts, any of which may have to be made."""
    return _BLOCK * (archives.as_bytes(path).count(b"/") + 1)
