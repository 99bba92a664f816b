"""Pulls images from the registries that the config lists, once however many callers ask."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nodeagent.model.config import Config, Registry
from nodeagent.model.errors import (
    ConflictError,
    LimitError,
    NodeagentError,
    NotFoundError,
    RefusedError,
    shortage,
)
from nodeagent.model.images import ImageInfo, ImportProgress
from nodeagent.model.references import Reference
from nodeagent.supervisor.audit.trail import Trail
from nodeagent.supervisor.images.downloads import Download, Downloader
from nodeagent.supervisor.images.importing import ImageImporter
from nodeagent.supervisor.settings import LiveSettings
from nodeagent.supervisor.storage.auditing import Change, audited
from nodeagent.supervisor.storage.storage import Storage
from nodeagent.supervisor.volume import images

MAX_PULLS = 256
"""Each team may have this many pulls running or waiting, and so may the callers with no team."""
_AT_ONCE = 4
"""This many of a team's pulls from one registry run at a time."""
_BEGUN = ImportProgress("downloading", 0, 0)


class PullRequest(NamedTuple):
    """A request says what to pull, under which name to store it, and who asks."""

    reference: Reference
    name: str
    team: str
    actor: str
    agent: str = ""
    is_first_use: bool = False
    """Whether a launch asks, for which any stored image of that name will do."""


@dataclass(eq=False)
class _Pull:
    """This is one pull under way, which all who ask for the same thing share."""

    request: PullRequest
    task: asyncio.Task[None] = field(init=False)
    callers: int = 0
    latest: ImportProgress | ImageInfo | NodeagentError = _BEGUN
    changed: asyncio.Event = field(default_factory=asyncio.Event)

    def tell(self, news: ImportProgress | ImageInfo | NodeagentError) -> None:
        if isinstance(self.latest, ImportProgress):
            self.latest, changed, self.changed = news, self.changed, asyncio.Event()
            changed.set()


def listed_registry(config: Config, reference: Reference) -> Registry:
    if registry := config.images.registry(reference.registry):
        return registry
    raise RefusedError(
        f"the registry {reference.registry} is not listed in the node's config; add "
        f"`images: {{registries: [{{host: {reference.registry}}}]}}`"
    )


def audited_import(
    storage: Storage, trail: Trail, image: ImageInfo, team: str, **row: Any
) -> contextlib.AbstractAsyncContextManager[Change]:
    """Records that an image is stored, whether it was sent or pulled."""
    path = storage.layout.image(image.name, team) / images.INFO
    row |= {"image": image.name, "digest": image.digest} | ({"team": team} if team else {})
    return audited(storage, trail, "image.import", path, mark=image.digest, **row)


class ImagePuller:
    """The puller downloads an image, and has the importer store it."""

    def __init__(
        self,
        settings: LiveSettings,
        downloader: Downloader,
        importer: ImageImporter,
        storage: Storage,
        trail: Trail,
        require_running: Callable[[], None],
    ) -> None:
        """`require_running` raises while the node is halted or is shutting down."""
        self._settings = settings
        self._downloader = downloader
        self._importer = importer
        self._storage = storage
        self._trail = trail
        self._require_running = require_running
        self._pulls: dict[str, dict[tuple[str, str], _Pull]] = defaultdict(dict)
        """By team, and then by name and reference."""
        self._running: dict[tuple[str, str], asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(_AT_ONCE)
        )

    async def pull(self, request: PullRequest) -> AsyncGenerator[ImportProgress | ImageInfo]:
        """Yields progress, and last the image. The pull ends early once all its callers have left.

        If the name is taken by the very image that the registry has, that counts as success.
        """
        await self._trail.require_writable()
        self._require_allowed(request)
        pull = self._pulls[request.team].get(_key(request)) or self._begin(request)
        pull.callers += 1
        try:
            while isinstance(news := pull.latest, ImportProgress):
                changed = pull.changed
                yield news
                await changed.wait()
        finally:
            pull.callers -= 1
            if not pull.callers:
                self._abort(pull, NodeagentError("its callers have left"))
        if isinstance(news, NodeagentError):
            raise type(news)(f"cannot pull {request.reference}: {news.message}", field="image")
        yield news

    def reconsider(self) -> None:
        """Ends each pull that a halt, a drain or a new config no longer allows."""
        for pull in [each for of_team in self._pulls.values() for each in of_team.values()]:
            try:
                self._require_allowed(pull.request)
            except NodeagentError as error:
                self._abort(pull, error)

    def _require_allowed(self, request: PullRequest) -> Registry:
        self._require_running()
        return listed_registry(self._settings.config, request.reference)

    def _begin(self, request: PullRequest) -> _Pull:
        if len(of_team := self._pulls[request.team]) >= MAX_PULLS:
            whose = f"the team {request.team}" if request.team else "the node"
            raise LimitError(f"{whose} is at its limit of {MAX_PULLS} pulls at once")
        pull = of_team[_key(request)] = _Pull(request)
        pull.task = self._storage.in_background(self._run(pull))
        return pull

    def _abort(self, pull: _Pull, error: NodeagentError) -> None:
        """Its callers hear at once, while its task cleans up."""
        if self._finish(pull, error):
            pull.task.cancel()

    def _finish(self, pull: _Pull, outcome: ImageInfo | NodeagentError) -> bool:
        """Says whether the pull was still under way."""
        if is_under_way := isinstance(pull.latest, ImportProgress):
            del self._pulls[pull.request.team][_key(pull.request)]
            pull.tell(outcome)
        return is_under_way

    async def _run(self, pull: _Pull) -> None:
        try:
            async with self._running[pull.request.team, pull.request.reference.registry]:
                image = await self._fetch(pull)
            self._finish(pull, image)
        except NodeagentError as error:
            self._finish(pull, error)
        except Exception as error:
            self._finish(pull, shortage(error) or NodeagentError(f"internal error: {error!r}"))
            if not shortage(error):
                raise

    async def _fetch(self, pull: _Pull) -> ImageInfo:
        request = pull.request
        if request.is_first_use and (stored := await self._stored(request)):
            return stored  # Another pull has ended since the launch looked.
        async with self._downloader.download(
            request.reference,
            self._require_allowed(request),
            lambda size: pull.tell(ImportProgress("downloading", size, 0)),
        ) as download:
            if not (stored := await self._stored(request)):
                try:
                    return await self._import(pull, download)
                except ConflictError:  # Another node on the volume was quicker.
                    if not (stored := await self._stored(request)):
                        raise
        if request.is_first_use or stored.digest == download.digest:
            return stored
        raise ConflictError(
            f"there already is an image {request.name}, and it is another one; remove it, or "
            "choose another name"
        )

    async def _import(self, pull: _Pull, download: Download) -> ImageInfo:
        request = pull.request

        def keeping(image: ImageInfo) -> contextlib.AbstractAsyncContextManager[Change]:
            who = {"actor": request.actor, "agent": request.agent}
            return audited_import(
                self._storage,
                self._trail,
                image,
                request.team,
                reference=str(request.reference),
                **who,
            )

        events = self._importer.import_image(
            request.name, request.team, download.size, download.data, keeping
        )
        async with contextlib.aclosing(events):
            async for event in events:
                if isinstance(event, ImportProgress):
                    pull.tell(event)
        assert isinstance(event, ImageInfo)
        return event

    async def _stored(self, request: PullRequest) -> ImageInfo | None:
        with contextlib.suppress(NotFoundError):
            return await self._storage.run(self._storage.images.find, request.name, request.team)
        return None


def _key(request: PullRequest) -> tuple[str, str]:
    return request.name, str(request.reference)
