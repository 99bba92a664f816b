# Generated from ../asynchronous/changes.py by `./dev generate`. Edit that file.
"""The handle for what a sandbox under review has written, and the listing of all such."""

import contextlib
import os
from collections.abc import Generator, Sequence

from nodeagent.client import calls
from nodeagent.client.blocking.connection import Connection
from nodeagent.client.calls import FilePath
from nodeagent.client.endpoints import NodeEndpoint
from nodeagent.client.placement import Answers, ToNode
from nodeagent.client.results import MAX_OUTPUT
from nodeagent.model.changes import HeldChange, HeldChangesInfo
from nodeagent.model.errors import InvalidInputError, NotFoundError, quoted
from nodeagent.model.wire import from_message, from_raw_names
from nodeagent.v1 import change_pb2 as pb


class Changes:
    """This stands for the writes that a sandbox with `review` made to a directory of its node.

    Get one from the client's `changes`. Each `paths` starts at the top of that directory, and
    narrows a call to what lies at or beneath those. A call raises `NotFoundError` if nothing is
    held, as when the sandbox changed nothing.
    """

    def __init__(self, connection: Connection, sandbox_id: str) -> None:
        self._connection = connection
        self.id = sandbox_id

    def info(self) -> HeldChangesInfo:
        """Says which directory they are to, and whether a sandbox is still using them."""
        return (self._find())[1]

    def list(self, paths: Sequence[FilePath] = ()) -> list[HeldChange]:
        """Lists each changed path, with ignored files and deletions. The sandbox may be live."""
        with contextlib.closing(self._diff(paths)) as responses:
            return [_change(each) for page in responses for each in page.changes]

    def patch(
        self, paths: Sequence[FilePath] = (), *, binary: bool = True, max_size: int = MAX_OUTPUT
    ) -> bytes:
        """Returns them as a patch in git's format. The keywords are as in a sandbox's `patch`."""
        patch = bytearray()
        with contextlib.closing(self._diff(paths, patch=True, binary=binary)) as responses:
            for response in responses:
                patch += response.patch
                if len(patch) > max_size:
                    raise InvalidInputError(f"has a patch of over {max_size} bytes", field="paths")
        return bytes(patch)

    def apply(
        self, paths: Sequence[FilePath] = (), *, conflicts: str = "refuse"
    ) -> Sequence[HeldChange]:
        """Makes the changes in the directory, and returns them. Any others stay held.

        If the host has changed one of the paths too, it raises `ConflictError` and applies nothing,
        unless `conflicts` is `"skip"` or `"overwrite"`. It raises `InUseError` while the sandbox is
        live. If it is cut off, call it again.
        """
        request = calls.request(pb.ApplyChangesRequest, id=self.id, conflicts=conflicts)
        request.paths.extend(_encoded(paths))
        route = self._route()
        responses = self._connection.stream(route, lambda api: api.change.ApplyChanges, request)
        with contextlib.closing(responses):
            return [_change(each) for page in responses for each in page.applied]

    def discard(self) -> None:
        """Erases them all. It raises `InUseError` while the sandbox is live."""
        request = calls.request(pb.DiscardChangesRequest, id=self.id)
        route = self._route()
        self._connection.call(route, lambda api: api.change.DiscardChanges, request)

    def _diff(self, paths: Sequence[FilePath], **how: bool) -> Generator[pb.DiffChangesResponse]:
        request = calls.request(pb.DiffChangesRequest, id=self.id, **how)
        request.paths.extend(_encoded(paths))
        route = self._route()
        responses = self._connection.stream(route, lambda api: api.change.DiffChanges, request)
        with contextlib.closing(responses):
            yield from responses

    def _route(self) -> ToNode:
        return ToNode((self._connection.nodes()).only or (self._find())[0])

    def _find(self) -> tuple[NodeEndpoint, HeldChangesInfo]:
        if self.id:
            answers = _ask_each(self._connection, self.id)
            for node, found in answers.by_node.items():
                if found:
                    return node, found[-1]
            answers.if_complete(None)
        raise NotFoundError(f"no changes are held for a sandbox {quoted(self.id)}")


def all_held(connection: Connection) -> list[HeldChangesInfo]:
    answers = _ask_each(connection, "")
    by_id = {each.id: each for found in answers.by_node.values() for each in found}
    return answers.if_complete(sorted(by_id.values(), key=lambda each: each.updated))


def _ask_each(connection: Connection, sandbox_id: str) -> Answers[list[HeldChangesInfo]]:
    """Each node holds its own, even where they share a volume."""
    request = calls.request(pb.ListChangesRequest, id=sandbox_id)

    def listed(node: NodeEndpoint) -> list[HeldChangesInfo]:
        responses = connection.stream(ToNode(node), lambda api: api.change.ListChanges, request)
        with contextlib.closing(responses):
            pages = list(responses)
        return [from_message(HeldChangesInfo, each) for page in pages for each in page.held]

    return (connection.nodes()).on_each(listed)


def _change(message: pb.HeldChange) -> HeldChange:
    return from_raw_names(HeldChange, message, "path")


def _encoded(paths: Sequence[FilePath]) -> list[bytes]:
    if isinstance(paths, str | bytes | os.PathLike):
        raise InvalidInputError("is one path; give a list of them", field="paths")
    return [*map(os.fsencode, paths)]
