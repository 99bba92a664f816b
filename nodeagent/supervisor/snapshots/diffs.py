"""Tells what a live sandbox has changed in its own files since its launch."""

import contextlib
import json
import os
import posixpath
from collections.abc import AsyncGenerator, Awaitable, Callable
from pathlib import PurePosixPath

from nodeagent.ipc.launcher import Layers
from nodeagent.ipc.packer import MAX_UPPERS, TreeRequest
from nodeagent.linux.mountinfo import is_within
from nodeagent.model.errors import SandboxStateError, quoted
from nodeagent.model.files import Change, ChangeKind, FileKind
from nodeagent.model.plan import MountKind, Plan
from nodeagent.supervisor.images.cache import LayerCache
from nodeagent.supervisor.sandbox.files.session import BaseDirectories
from nodeagent.supervisor.sandbox.own_files import OwnTree, own_trees
from nodeagent.supervisor.sandbox.sandbox import Sandbox
from nodeagent.supervisor.snapshots.packer_link import Packers, Requests
from nodeagent.supervisor.snapshots.saving import are_apart, open_top_layers
from nodeagent.supervisor.volume.saved import Base, SavedFiles, places_in

_NOT_COMPARED = {
    MountKind.HOST: "a directory of the node",
    MountKind.VOLUME: "kept on the volume",
}


class Diffs:
    """This has the packer compare a sandbox's trees with what they began as. Nothing is frozen."""

    def __init__(self, packers: Packers, cache: LayerCache) -> None:
        self._packers = packers
        self._cache = cache

    async def send_patch(
        self, sandbox: Sandbox, path: str, send: Callable[[bytes], Awaitable[None]], *, binary: bool
    ) -> None:
        await self._compare(sandbox, path, "patch", send, binary=binary)

    async def send_changes(
        self, sandbox: Sandbox, path: str, send: Callable[[list[Change]], Awaitable[None]]
    ) -> None:
        unread = b""

        async def take(data: bytes) -> None:
            nonlocal unread
            *lines, unread = (unread + data).split(b"\n")
            if lines:
                await send([_change(*json.loads(line)) for line in lines])

        await self._compare(sandbox, path, "list", take)

    async def _compare(
        self,
        sandbox: Sandbox,
        path: str,
        job: str,
        take: Callable[[bytes], Awaitable[None]],
        *,
        binary: bool = False,
    ) -> None:
        async def relay(output: AsyncGenerator[bytes]) -> None:
            async with contextlib.aclosing(output):
                async for data in output:
                    await take(data)

        plan = sandbox.context.plan
        place = _place_of(path, plan)
        async with contextlib.AsyncExitStack() as held:
            base, trees = await held.enter_async_context(sandbox.own_files(held_still=False))
            views, compared = list[Layers](), []
            for tree in trees:
                at = places_in(plan)[tree.name]
                if is_within(place, at) or is_within(at, place):
                    view, uppers = await self._base_of(tree, base, plan.team, held)
                    only = (
                        PurePosixPath(place).relative_to(at).parts if is_within(place, at) else ()
                    )
                    number = len(views) if view else None
                    skipped = tree.generated + tree.written_by_node
                    request = TreeRequest(
                        at, skipped, tree.made_directories, number, only, place, binary
                    )
                    compared.append((request, tree.directory, uppers))
                    views += filter(None, [view])

            async def requests(output: int) -> Requests:
                for request, directory, uppers in compared:
                    yield request, [directory, output, *uppers]

            uid, has_uppers = sandbox.summary.isolation.host_uid, any(e[2] for e in compared)
            output = self._packers.stream(
                job, uid, requests, views=(*views,), reads_overlays=has_uppers
            )
            await sandbox.while_running(relay(output))

    async def _base_of(
        self, tree: OwnTree, base: Base, team: str, held: contextlib.AsyncExitStack
    ) -> tuple[Layers | None, list[int]]:
        """Returns what the tree was launched with, and the layers that name all its changes.

        With none of those, the whole tree is compared.
        """
        first, chain = base.at_launch.get(tree.name, ()), base.files.layers.get(tree.name, ())
        if tree.upper is None or not tree.lower or (chain and not first):
            return None, []
        if first == chain:
            return tree.lower, [tree.upper]
        launched = Base(base.directory, SavedFiles({tree.name: first}, base.files.image), {})
        holding = self._cache.holding(launched, tree.name, team)
        view, since = await held.enter_async_context(holding), len(chain) - len(first)
        if chain[: len(first)] != first or since >= MAX_UPPERS:
            return view, []
        if not are_apart(tree.lower, chain, since):
            return view, []
        opened = held.enter_context(contextlib.ExitStack())
        return view, [*open_top_layers(tree.lower, since, opened), tree.upper]


def _place_of(path: str, plan: Plan) -> str:
    """Returns the absolute path, and refuses one whose changes cannot be told."""
    given = os.fsdecode(BaseDirectories(plan.exec_cwd, plan.env["HOME"]).absolute(path or "/"))
    place = posixpath.normpath("/" + given.lstrip("/"))
    wanted = plan.workspace if place == "/" else place
    own = [places_in(plan)[tree] for tree in own_trees(plan)]
    around = (mount for mount in plan.mounts if is_within(wanted, mount.at))
    nearest = max(around, key=lambda mount: len(mount.at), default=None)
    if nearest.at in own if nearest else any(is_within(at, wanted) for at in own):
        return place
    what = _NOT_COMPARED.get(nearest.kind) if nearest else None
    raise SandboxStateError(
        f"{quoted(wanted)} is {what or 'no part of a snapshot'}, so its changes are not tracked; "
        f"name a path in {' or '.join(own)}" + ", or launch with `ephemeral`" * bool(plan.agent)
        if own
        else "the sandbox has no files of its own, so its changes are not tracked"
    )


def _change(path: str, mode_before: int, mode: int) -> Change:
    kind = ChangeKind.MODIFIED if mode_before else ChangeKind.ADDED
    return Change(path, kind if mode else ChangeKind.DELETED, FileKind.of_mode(mode or mode_before))
