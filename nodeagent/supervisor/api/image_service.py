"""Implements ImageService. proto/nodeagent/v1/image.proto has each call's contract."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any

import msgspec

from nodeagent.linux import aio
from nodeagent.model.decode import decode, suggestion
from nodeagent.model.errors import InvalidInputError, NotFoundError, quoted
from nodeagent.model.images import ImageInfo, ImportProgress
from nodeagent.model.names import ImageName, Name
from nodeagent.model.references import Reference
from nodeagent.model.wire import to_message
from nodeagent.supervisor import volume_steps
from nodeagent.supervisor.api import callers, subjects
from nodeagent.supervisor.api import requests as read
from nodeagent.supervisor.api.callers import Context, actor
from nodeagent.supervisor.api.permissions import (
    ANY_PERMISSION,
    GOVERN,
)
from nodeagent.supervisor.api.rpc import Service, rpc
from nodeagent.supervisor.audit.trail import Trail
from nodeagent.supervisor.images.importing import ImageImporter
from nodeagent.supervisor.images.pulling import ImagePuller, PullRequest, audited_import
from nodeagent.supervisor.settings import LiveSettings
from nodeagent.supervisor.storage.auditing import audited
from nodeagent.supervisor.storage.storage import Storage
from nodeagent.v1 import image_pb2 as pb
from nodeagent.v1.image_pb2_grpc import ImageServiceServicer

_PAGE_BYTES = 32 * 1024 * 1024
"""It is large, since a client of the first release reads only one page."""


class ImageService(ImageServiceServicer, Service):
    """This service imports, pulls, lists and deletes images."""

    descriptor = pb.DESCRIPTOR.services_by_name["ImageService"]

    def __init__(
        self,
        settings: LiveSettings,
        importer: ImageImporter,
        puller: ImagePuller,
        storage: Storage,
        trail: Trail,
    ) -> None:
        self._settings = settings
        self._importer = importer
        self._puller = puller
        self._storage = storage
        self._trail = trail

    @rpc(pb.ImportImageRequest, needs=GOVERN, subject=lambda first: subjects.team(first.start))
    async def ImportImage(
        self, request_iterator: AsyncIterator[pb.ImportImageRequest], context: Context
    ) -> None:
        def keeping(image: ImageInfo) -> contextlib.AbstractAsyncContextManager[object]:
            return audited_import(self._storage, self._trail, image, team, actor=actor())

        start = (await read.first(request_iterator, "start")).start
        name, data = _new_name(start.name), (request.data async for request in request_iterator)
        team = self._known(_team(start.team))
        await self._trail.require_writable()
        events = self._importer.import_image(name, team, start.size_bytes, data, keeping)
        await _send(events, pb.ImportImageResponse, context)

    @rpc(pb.PullImageRequest, needs=GOVERN, subject=subjects.team, audits_any_refusal=True)
    async def PullImage(self, request: pb.PullImageRequest, context: Context) -> None:
        try:
            reference = Reference.parse(request.reference)
        except ValueError as error:
            raise InvalidInputError(str(error), field="reference") from None
        name = _new_name(request.name or request.reference, reference.digest)
        team = self._known(_team(request.team))
        events = self._puller.pull(PullRequest(reference, name, team, actor()))
        await _send(events, pb.PullImageResponse, context)

    @rpc(pb.ListImagesRequest, needs=ANY_PERMISSION, subject=subjects.visible)
    async def ListImages(
        self, request: pb.ListImagesRequest, context: Context
    ) -> pb.ListImagesResponse:
        sees = functools.cache(callers.current.get().sees)

        def listed() -> pb.ListImagesResponse:
            page, size = list[ImageInfo](), 0
            for each in self._storage.images.all():
                if _page_token(each) > request.page_token and (not each.team or sees(each.team)):
                    if size > _PAGE_BYTES:
                        token = _page_token(page[-1])
                        return to_message(pb.ListImagesResponse, images=page, next_page_token=token)
                    page.append(each)
                    size += len(msgspec.msgpack.encode(each))
            return to_message(pb.ListImagesResponse, images=page)

        return await volume_steps.step(listed)

    @rpc(pb.DeleteImageRequest, needs=GOVERN, subject=subjects.team)
    async def DeleteImage(
        self, request: pb.DeleteImageRequest, context: Context
    ) -> pb.DeleteImageResponse:
        # The team need not be in the config, or the images of a former one could never go.
        name, team = _name(request.name), _team(request.team)
        if team != request.team and not await self._has(name, team) and await self._has(name, ""):
            callers.current.get().require(GOVERN, agent="")
        if not team and not await self._has(name, ""):
            for owner in filter(callers.current.get().sees, self._settings.config.teams):
                if await self._has(name, owner):
                    problem = f"the image {name} is the team {owner}'s; name that team to remove it"
                    raise NotFoundError(problem, field="team")
        await asyncio.shield(aio.spawn(self._delete(name, team)))
        return pb.DeleteImageResponse()

    async def _delete(self, name: str, team: str) -> None:
        storage, path = self._storage, self._storage.layout.image(name, team)
        row: dict[str, Any] = {"actor": actor(), "image": name} | ({"team": team} if team else {})
        removing = audited(storage, self._trail, "image.delete", path, **row)
        await self._importer.delete(name, team, removing)

    async def _has(self, name: str, team: str) -> bool:
        return await self._storage.run(self._storage.layout.image(name, team).exists)

    def _known(self, team: str) -> str:
        if team and team not in (teams := self._settings.config.teams):
            fix = suggestion(team, teams) if teams else "the node's config has no `teams`"
            raise InvalidInputError(f"{quoted(team)} is unknown; {fix}", field="team")
        return team


async def _send(
    events: AsyncGenerator[ImportProgress | ImageInfo],
    response: type[pb.ImportImageResponse | pb.PullImageResponse],
    context: Context,
) -> None:
    async with contextlib.aclosing(events):
        async for event in events:
            field = "image" if isinstance(event, ImageInfo) else "progress"
            await context.write(to_message(response, **{field: event}))


def _team(named: str) -> str:
    team = callers.current.get().acting_team(GOVERN, named)
    return team and str(decode(Name, team, field="team"))


def _name(text: str) -> str:
    return str(decode(ImageName, text, field="name"))


def _new_name(text: str, pulled_digest: str = "") -> str:
    """A launch trusts a name that pins a digest, so only a pull of that digest may have it."""
    spelled = Reference.in_name(name := _name(text))
    if spelled and spelled.digest and spelled.digest != pulled_digest:
        raise InvalidInputError(
            "has a digest, so only a pull of that digest can take it; choose another name",
            field="name",
        )
    return name


def _page_token(image: ImageInfo) -> str:
    return f"{image.name} {image.team}"
