"""The handle for what a sandbox under review has written, and the listing of all such."""

import contextlib
import os
from collections.abc import AsyncGenerator, Sequence

from nodeagent.client import calls
from nodeagent.client.asynchronous.connection import AsyncConnection
from nodeagent.client.calls import FilePath
from nodeagent.client.endpoints import NodeEndpoint
from nodeagent.client.placement import Answers, ToNode
from nodeagent.client.results import MAX_OUTPUT
from nodeagent.model.changes import HeldChange, HeldChangesInfo
from nodeagent.model.errors import InvalidInputError, NotFoundError, quoted
from nodeagent.model.wire import from_message, from_raw_names
from nodeagent.v1 import change_pb2 as pb


class AsyncChanges:
    """This stands for the writes that a sandbox with `review` made to a directory of its node.

    Get one from the client's `changes`. Each `paths` starts at the top of that directory, and
    narrows a call to what lies at or beneath those. A call raises `NotFoundError` if nothing is
    held, as when the sandbox changed nothing.
    """

    def __init__(self, connection: AsyncConnection, sandbox_id: str) -> None:
        self._connection = connection
        self.id = sandbox_id

    async def info(self) -> HeldChangesInfo:
        """Says which directory they are to, and whether a sandbox is still using them."""
        return (await self._find())[1]

    async def list(self, paths: Sequence[FilePath] = ()) -> list[HeldChange]:
        """Lists each changed path, with ignored files and deletions. The sandbox may be live."""
        async with contextlib.aclosing(self._diff(paths)) as responses:
            return [_change(each) async for page in responses for each in page.changes]

    async def patch(
        self, paths: Sequence[FilePath] = (), *, binary: bool = True, max_size: int = MAX_OUTPUT
    ) -> bytes:
        """Returns them as a patch in git's format. The keywords are as in a sandbox's `patch`."""
        patch = bytearray()
        async with contextlib.aclosing(self._diff(paths, patch=True, binary=binary)) as responses:
            async for response in responses:
                patch += response.patch
                if len(patch) > max_size:
                    raise InvalidInputError(f"has a patch of over {max_size} bytes", field="paths")
        return bytes(patch)

    async def apply(
        self, paths: Sequence[FilePath] = (), *, conflicts: str = "refuse"
    ) -> Sequence[HeldChange]:
        """Makes the changes in the directory, and returns them. Any others stay held.

        If the host has changed one of the paths too, it raises `ConflictError` and applies nothing,
        unless `conflicts` is `"skip"` or `"overwrite"`. It raises `InUseError` while the sandbox is
        live. If it is cut off, call it again.
        """
        request = calls.request(pb.ApplyChangesRequest, id=self.id, conflicts=conflicts)
        request.paths.extend(_encoded(paths))
        route = await self._route()
        responses = self._connection.stream(route, lambda api: api.change.ApplyChanges, request)
        async with contextlib.aclosing(responses):
            return [_change(each) async for page in responses for each in page.applied]

    async def discard(self) -> None:
        """Erases them all. It raises `InUseError` while the sandbox is live."""
        request = calls.request(pb.DiscardChangesRequest, id=self.id)
        route = await self._route()
        await self._connection.call(route, lambda api: api.change.DiscardChanges, request)

    async def _diff(
        self, paths: Sequence[FilePath], **how: bool
    ) -> AsyncGenerator[pb.DiffChangesResponse]:
        request = calls.request(pb.DiffChangesRequest, id=self.id, **how)
        request.paths.extend(_encoded(paths))
        route = await self._route()
        responses = self._connection.stream(route, lambda api: api.change.DiffChanges, request)
        async with contextlib.aclosing(responses):
            async for response in responses:
                yield response

    async def _route(self) -> ToNode:
        return ToNode((await self._connection.nodes()).only or (await self._find())[0])

    async def _find(self) -> tuple[NodeEndpoint, HeldChangesInfo]:
        if self.id:
            answers = await _ask_each(self._connection, self.id)
            for node, found in answers.by_node.items():
                if found:
                    return node, found[-1]
            answers.if_complete(None)
        raise NotFoundError(f"no changes are held for a sandbox {quoted(self.id)}")


async def all_held(connection: AsyncConnection) -> list[HeldChangesInfo]:
    answers = await _ask_each(connection, "")
    by_id = {each.id: each for found in answers.by_node.values() for each in found}
    return answers.if_complete(sorted(by_id.values(), key=lambda each: each.updated))


async def _ask_each(connection: AsyncConnection, sandbox_id: str) -> Answers[list[HeldChangesInfo]]:
    """Each node holds its own, even where they share a volume."""
    request = calls.request(pb.ListChangesRequest, id=sandbox_id)

    async def listed(node: NodeEndpoint) -> list[HeldChangesInfo]:
        responses = connection.stream(ToNode(node), lambda api: api.change.ListChanges, request)
        async with contextlib.aclosing(responses):
            pages = [page async for page in responses]
        return [from_message(HeldChangesInfo, each) for page in pages for each in page.held]

    return await (await connection.nodes()).on_each(listed)


def _change(message: pb.HeldChange) -> HeldChange:
    return from_raw_names(HeldChange, message, "path")


def _encoded(paths: Sequence[FilePath]) -> list[bytes]:
    if isinstance(paths, str | bytes | os.PathLike):
        raise InvalidInputError("is one path; give a list of them", field="paths")
    return [*map(os.fsencode, paths)]
