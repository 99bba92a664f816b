"""Images, on each volume that the address leads to."""

import contextlib
import os
from collections.abc import Callable, Iterator

from nodeagent.client import calls, everywhere
from nodeagent.client.channels import Member
from nodeagent.client.connection import Attempt, Connection
from nodeagent.client.finding import Path
from nodeagent.client.transfer import local_errors
from nodeagent.model.errors import InvalidInputError, NodeagentError, UnavailableError
from nodeagent.model.images import ImageInfo, ImportProgress
from nodeagent.model.wire import from_message
from nodeagent.v1 import image_pb2 as pb

OnProgress = Callable[[ImportProgress], None] | None


def import_image(node: Connection, archive: Path, name: str, on_progress: OnProgress) -> ImageInfo:
    with local_errors(archive):
        size = os.stat(archive).st_size
        if not os.path.isfile(archive):
            raise InvalidInputError("is not a file", source=os.fspath(archive))
        open(archive, "rb").close()
    start = pb.ImportImageRequest(start=calls.request(pb.ImportStart, name=name, size_bytes=size))

    def data() -> Iterator[pb.ImportImageRequest]:
        with open(archive, "rb") as file:
            while chunk := file.read(4 * calls.CHUNK):
                yield pb.ImportImageRequest(data=chunk)

    def import_to(member: Member) -> ImageInfo:
        stream = node.stream_from(
            Attempt(node.placement, member, "Image.ImportImage"), start, data()
        )
        with contextlib.closing(stream):
            for response in stream:
                if response.HasField("image"):
                    return from_message(ImageInfo, response.image)
                if on_progress:
                    on_progress(from_message(ImportProgress, response.progress))
        raise UnavailableError("the node closed the stream before the import had ended")

    try:
        poll = everywhere.on_volumes(node, import_to)
    except NodeagentError as error:
        if error.field == "archive":
            error.source, error.field = os.fspath(archive), ""
        raise
    imported: list[ImageInfo] = [*poll.answers.values()]
    return poll.whole(imported)[0]


def images(node: Connection) -> list[ImageInfo]:
    request = pb.ListImagesRequest()
    poll = everywhere.on_volumes(
        node, lambda each: node.placement.ask(each, "Image.ListImages", request)
    )
    found = {
        (each.name, each.digest): each for page in poll.answers.values() for each in page.images
    }
    return poll.whole([from_message(ImageInfo, found[key]) for key in sorted(found)])


def delete_image(node: Connection, name: str) -> None:
    request = calls.request(pb.DeleteImageRequest, name=name)
    everywhere.on_volumes(
        node, lambda each: node.placement.ask(each, "Image.DeleteImage", request)
    ).whole(None)
