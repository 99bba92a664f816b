"""Implements ImageService. proto/nodeagent/v1/image.proto has each call's contract."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Any

from nodeagent.linux import aio
from nodeagent.model.decode import decode
from nodeagent.model.images import ImageInfo
from nodeagent.model.names import ImageName
from nodeagent.model.wire import to_message
from nodeagent.supervisor.api import requests as read
from nodeagent.supervisor.api import subjects
from nodeagent.supervisor.api.callers import Context, actor
from nodeagent.supervisor.api.permissions import (
    ANY_PERMISSION,
    GOVERN,
)
from nodeagent.supervisor.api.rpc import Service, rpc
from nodeagent.supervisor.audit.trail import Trail
from nodeagent.supervisor.images.importing import ImageImporter
from nodeagent.supervisor.sessions import threads
from nodeagent.supervisor.storage.auditing import audited
from nodeagent.supervisor.storage.storage import Storage
from nodeagent.supervisor.volume import images
from nodeagent.v1 import image_pb2 as pb
from nodeagent.v1.image_pb2_grpc import ImageServiceServicer


class ImageService(ImageServiceServicer, Service):
    """This service imports, lists and deletes images."""

    descriptor = pb.DESCRIPTOR.services_by_name["ImageService"]

    def __init__(self, importer: ImageImporter, storage: Storage, trail: Trail) -> None:
        self._importer = importer
        self._storage = storage
        self._trail = trail

    @rpc(pb.ImportImageRequest, needs=GOVERN, subject=subjects.node)
    async def ImportImage(
        self, request_iterator: AsyncIterator[pb.ImportImageRequest], context: Context
    ) -> None:
        def keeping(image: ImageInfo) -> contextlib.AbstractAsyncContextManager[object]:
            path, digest = self._storage.layout.image(name) / images.INFO, image.digest
            row: dict[str, Any] = {"actor": actor(), "image": name, "digest": digest}
            return audited(self._storage, self._trail, "image.import", path, mark=digest, **row)

        start = (await read.first(request_iterator, "start")).start
        name, data = _name(start.name), (request.data async for request in request_iterator)
        await self._trail.require_writable()
        events = self._importer.import_image(name, "", start.size_bytes, data, keeping)
        async with contextlib.aclosing(events):
            async for event in events:
                if isinstance(event, ImageInfo):
                    await context.write(to_message(pb.ImportImageResponse, image=event))
                else:
                    await context.write(to_message(pb.ImportImageResponse, progress=event))

    @rpc(pb.ListImagesRequest, needs=ANY_PERMISSION, subject=subjects.visible)
    async def ListImages(
        self, request: pb.ListImagesRequest, context: Context
    ) -> pb.ListImagesResponse:
        def listed() -> pb.ListImagesResponse:
            return to_message(pb.ListImagesResponse, images=self._storage.images.all())

        return await threads.read(listed)

    @rpc(pb.DeleteImageRequest, needs=GOVERN, subject=subjects.node)
    async def DeleteImage(
        self, request: pb.DeleteImageRequest, context: Context
    ) -> pb.DeleteImageResponse:
        await asyncio.shield(aio.spawn(self._delete(_name(request.name))))
        return pb.DeleteImageResponse()

    async def _delete(self, name: str) -> None:
        storage, path = self._storage, self._storage.layout.image(name)
        removing = audited(storage, self._trail, "image.delete", path, actor=actor(), image=name)
        await self._importer.delete(name, "", removing)


def _name(text: str) -> str:
    return str(decode(ImageName, text, field="name"))
