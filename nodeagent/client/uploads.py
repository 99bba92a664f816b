"""Sends files and image archives to a node. These calls block, so `AsyncClient` uses a thread.

A thread cannot be cancelled, so each call takes a `Cancellation` for its caller to close.
"""

import contextlib
import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from google.protobuf.message import Message

from nodeagent.client import calls
from nodeagent.client.cancellation import Cancellation
from nodeagent.client.discovery import Path
from nodeagent.client.endpoints import NodeEndpoint
from nodeagent.model.errors import InvalidInputError, NodeagentError, UnavailableError
from nodeagent.model.images import ImageInfo, ImportProgress
from nodeagent.model.wire import from_message
from nodeagent.v1 import file_pb2, image_pb2

if TYPE_CHECKING:
    from nodeagent.client.blocking.channels import Channels
    from nodeagent.client.blocking.stubs import Stubs

OnProgress = Callable[[ImportProgress], None] | None
UploadMethod = Callable[["Stubs"], Any]
"""This picks a method that takes a stream of requests, and gives one response."""


def send_files(
    channels: "Channels",
    node: NodeEndpoint,
    method: UploadMethod,
    requests: Iterator[Message],
    cancellation: Cancellation,
) -> None:
    """gRPC swallows an error of the caller's data, so that is kept here and raised again."""
    failures: list[Exception] = []

    def until_cancelled() -> Iterator[Message]:
        try:
            yield from itertools.takewhile(lambda _: not cancellation.is_closed, requests)
        except Exception as error:  # The node takes a stream that just stops for one cut off.
            failures.append(error)

    call = method(channels.stubs(node)).future(until_cancelled(), metadata=calls.METADATA)
    try:
        with cancellation.covering(call.cancel), channels.translating_errors(node):
            call.result()
    except NodeagentError:
        if failures and not cancellation.is_closed:  # A caller that has left has closed the file.
            raise failures[0] from None
        raise


def write_requests(target: file_pb2.WriteTarget, data: calls.Content) -> Iterator[Message]:
    yield file_pb2.WriteFileRequest(target=target)
    pieces: Iterable[object] = calls.input_items(data)
    if read := getattr(data, "read", None):
        pieces = iter(lambda: read(calls.CHUNK) or None, None)
    for piece in pieces:
        for chunk in calls.chunks(calls.as_bytes(piece, "data")):
            yield file_pb2.WriteFileRequest(data=chunk)
    yield file_pb2.WriteFileRequest(last=True)


def start_of_import(archive: Path, name: str, team: str) -> image_pb2.ImportImageRequest:
    """Checks that the archive can be read, so that a local fault is reported as one."""
    with calls.local_errors(archive):
        size = os.stat(archive).st_size
        if not os.path.isfile(archive):
            raise InvalidInputError("is not a file", source=os.fspath(archive))
        open(archive, "rb").close()
    start = calls.request(image_pb2.ImportStart, name=name, size_bytes=size, team=team)
    return image_pb2.ImportImageRequest(start=start)


def send_image(
    channels: "Channels",
    node: NodeEndpoint,
    start: image_pb2.ImportImageRequest,
    archive: Path,
    on_progress: OnProgress,
    cancellation: Cancellation,
) -> ImageInfo:
    def data() -> Iterator[image_pb2.ImportImageRequest]:
        with open(archive, "rb") as file:
            while chunk := file.read(4 * calls.CHUNK):
                yield image_pb2.ImportImageRequest(data=chunk)

    responses = channels.exchange(
        node, lambda api: api.image.ImportImage, start, data(), cancellation
    )
    try:
        with contextlib.closing(responses):
            for response in responses:
                if response.HasField("image"):
                    return from_message(ImageInfo, response.image)
                if on_progress and not cancellation.is_closed:
                    on_progress(from_message(ImportProgress, response.progress))
    except NodeagentError as error:
        if error.field == "archive":
            error.source, error.field = os.fspath(archive), ""
        raise
    raise UnavailableError("the node closed the stream before the import had ended")
