"""Packs the trees of a live sandbox into layers, in a directory that is staged on the volume."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from nodeagent.ipc.launcher import Layers
from nodeagent.ipc.packer import TreeRequest
from nodeagent.linux import aio
from nodeagent.model.errors import NodeagentError
from nodeagent.model.governance import AgentPolicy
from nodeagent.model.plan import MountKind
from nodeagent.supervisor import fair_share
from nodeagent.supervisor.images.cache import LayerCache
from nodeagent.supervisor.images.unpacker_link import Grant
from nodeagent.supervisor.sandbox.own_files import OwnTree
from nodeagent.supervisor.sandbox.sandbox import Sandbox
from nodeagent.supervisor.snapshots import merging
from nodeagent.supervisor.snapshots.budget import Bound
from nodeagent.supervisor.snapshots.merging import Merge
from nodeagent.supervisor.snapshots.packer_link import Packers, Request, each_of
from nodeagent.supervisor.storage.storage import Storage
from nodeagent.supervisor.volume import layers, saved, snapshots, writes
from nodeagent.supervisor.volume.saved import PLACES, ROOT, Base, Chains, SavedFiles

_COLLECTING_SECONDS = 0.25


class Packed(NamedTuple):
    """This is what a staged directory now holds the blobs of."""

    files: SavedFiles
    at_launch: dict[str, tuple[str, ...]]
    excess: str
    """Which bound the files would pass once they are unpacked, if any."""


@dataclass
class _NewLayer:
    """This is a layer that is about to be packed, and the layers that it will lie on."""

    tree: str
    below: tuple[str, ...]
    directory: int
    uppers: list[int] = field(default_factory=list)
    skipped: Sequence[str] = ()
    is_image: bool = False
    """An image of the first release has no layers, so all of it first becomes one."""


class Saver:
    """The saver does what taking a snapshot and hibernating have in common."""

    def __init__(self, storage: Storage, packers: Packers, cache: LayerCache) -> None:
        self._storage = storage
        self._cache = cache
        self.packers = packers
        self._warming: dict[asyncio.Task[None], Path] = {}
        self._collecting = asyncio.Lock()
        self._is_collection_due = False
        storage.before_finishing(self._stop_warming)

    @contextlib.asynccontextmanager
    async def staging(self) -> AsyncIterator[Path]:
        """Gives a new directory, which is removed afterwards unless the block has renamed it."""
        storage, staged = self._storage, self._storage.images.temporary_path()

        async def remove() -> None:
            storage.marks.renewed.discard(staged)
            with contextlib.suppress(NodeagentError):  # Then it goes as a dead supervisor's does.
                await storage.run(saved.remove, staged)

        try:
            await storage.run(storage.layout.check_format)
            await aio.seen_through(storage.run(storage.images.stage, staged))
            yield staged
        finally:
            await aio.seen_through(remove())

    async def agents_limit(self, policy: AgentPolicy | None) -> list[Bound]:
        """A policy's `limits.disk` also bounds all that is saved of its agent, taken together."""
        if not (policy and (limit := policy.spec.limits.disk)):
            return []
        storage, agent = self._storage, policy.agent

        def measure() -> int:
            taken = [each.directory for each in snapshots.taken_from(storage.layout, agent)]
            asleep = [each.directory for each in storage.hibernated.all(agent.__eq__)]
            return saved.size_of(taken + asleep)

        problem = (
            f"the snapshots and hibernated sandboxes of {agent} would be over the disk limit of "
            f"{limit} in its policy; remove some"
        )
        return [Bound(("saved", agent), limit - await storage.run(measure), problem)]

    async def pack_sandbox(
        self,
        sandbox: Sandbox,
        base: Base,
        trees: list[OwnTree],
        staged: Path,
        grant: Grant,
        *,
        keeps_launch: bool = False,
    ) -> Packed:
        """With `keeps_launch`, the layers that it was launched with are kept, and not merged."""
        image = base.files.image
        fixed = base.at_launch if keeps_launch else {ROOT: image.layers if image else ()}
        quota = sandbox.context.config.quota_of(sandbox.summary.team).disk
        has_earlier = bool(saved.ids_in(base.files.layers) - saved.ids_in(fixed))
        # Earlier layers may be full of files that it has rewritten or removed since.
        for merge in (merging.to_merge, merging.all_of) if has_earlier else (merging.to_merge,):
            files, at_launch = await self._pack_trees(
                sandbox, base, trees, fixed, merge, staged, grant
            )
            excess = merging.over_quota(files, sandbox.summary.team, quota)
            if has_earlier and keeps_launch:
                excess = excess or merging.over_limit(files, at_launch, sandbox.summary.limits)
            if not excess:
                break
        return Packed(files, at_launch, excess)

    async def _pack_trees(
        self,
        sandbox: Sandbox,
        base: Base,
        trees: list[OwnTree],
        fixed: Chains,
        merge: Merge,
        staged: Path,
        grant: Grant,
    ) -> tuple[SavedFiles, dict[str, tuple[str, ...]]]:
        plan, image = sandbox.context.plan, base.files.image
        with contextlib.ExitStack() as held:

            def prepare() -> list[_NewLayer]:
                new = [
                    layer
                    for tree in trees
                    for layer in _layers_for(tree, base, len(fixed.get(tree.name, ())), merge, held)
                ]
                kept = saved.ids_in({each.tree: each.below for each in new}, fixed)
                saved.drop_blobs(staged, kept)  # They are of a first try.
                saved.link_blobs(kept, base.directory, staged)
                return new

            new = await aio.seen_through(self._storage.run(prepare))
            made = await self._pack(new, sandbox.summary.isolation.host_uid, staged, grant)
        chains, at_launch = dict[str, tuple[str, ...]](), dict(base.at_launch)
        for layer, (id_, _) in zip(new, made, strict=True):
            chains[layer.tree] = (*chains.get(layer.tree, layer.below), *filter(None, [id_]))
            if layer.is_image and image:
                image, at_launch[ROOT] = replace(image, layers=chains[ROOT]), chains[ROOT]
        kept_kinds = (MountKind.HOST, MountKind.VOLUME)
        is_kept = any(m.at == plan.workspace and m.kind in kept_kinds for m in plan.mounts)
        known, named = base.files.sizes | dict(made), saved.ids_in(chains, at_launch)
        sizes = {id_: size for id_, size in known.items() if id_ in named}
        return SavedFiles(chains, image, plan.isolation.root_inside, not is_kept, sizes), at_launch

    async def pack_workspace(
        self, workspace: Path, uid: int | None, staged: Path, grant: Grant
    ) -> SavedFiles:
        with contextlib.ExitStack() as held:
            opening = self._storage.run(held.enter_context, writes.opened(workspace, os.O_PATH))
            layer = _NewLayer(saved.WORKSPACE, (), await aio.seen_through(opening))
            made = await self._pack([layer], uid, staged, grant)
        sizes = {id_: size for id_, size in made if id_}
        return SavedFiles({saved.WORKSPACE: (*sizes,)}, has_workspace=True, sizes=sizes)

    def warm_cache_soon(self, base: Base, team: str) -> None:
        """Unpacks what has just been saved, so that the next launch here need not wait for that."""

        async def unpack() -> None:
            with contextlib.suppress(NodeagentError):  # That launch will say what is wrong.
                for tree in (tree for tree, chain in base.files.layers.items() if chain):
                    async with self._cache.holding(base, tree, team):
                        pass

        self._warming[task := self._storage.in_background(unpack())] = base.directory
        task.add_done_callback(self._warming.pop)

    async def until_warm(self, directory: Path) -> None:
        if tasks := self._warming_from(directory):
            await asyncio.wait(tasks)

    async def remove(self, directory: Path, aside: Path) -> None:
        """Removes saved files, once they have been moved aside from that directory."""
        # A blob that is still open would keep its space, and NFS could not remove it.
        await aio.cancel(*self._warming_from(directory))
        await self._storage.run(saved.remove, aside)
        self.collect_soon()

    async def collect(self) -> None:
        """Takes the layers that nothing names any more out of the cache and the volume's store."""
        for task, directory in [*self._warming.items()]:
            if not await self._storage.run(directory.is_dir):
                await aio.cancel(task)
        await self._cache.collect()

    def collect_soon(self) -> None:
        """Removals that come close together share one pass."""

        async def collect() -> None:
            async with self._collecting:
                await asyncio.sleep(_COLLECTING_SECONDS)
                self._is_collection_due = False
                await self.collect()

        if not self._is_collection_due:
            self._is_collection_due = True
            with fair_share.charged_to(""):
                self._storage.in_background(collect())

    def _warming_from(self, directory: Path) -> list[asyncio.Task[None]]:
        return [task for task, its in self._warming.items() if its == directory]

    def _stop_warming(self) -> None:
        for task in self._warming:
            task.cancel()

    async def _pack(
        self, new: list[_NewLayer], uid: int | None, staged: Path, grant: Grant
    ) -> list[tuple[str, int]]:
        """Returns each layer's id and its unpacked size. One that would be empty has no id."""
        paths = [staged / layers.DIRECTORY / f"new-{number}" for number in range(len(new))]
        with contextlib.ExitStack() as held:

            def create() -> list[Request]:
                requests: list[Request] = []
                for layer, path in zip(new, paths, strict=True):
                    blob = held.enter_context(writes.opened(path, os.O_WRONLY | os.O_CREAT))
                    request = TreeRequest(PLACES[layer.tree], layer.skipped)
                    requests.append((request, [layer.directory, blob, *layer.uppers]))
                return requests

            def name_blobs() -> None:
                held.close()
                for path, (id_, _) in zip(paths, made, strict=True):
                    if id_ and not layers.blob(staged, id_).exists():
                        path.rename(layers.blob(staged, id_))
                    path.unlink(missing_ok=True)

            requests = each_of(await aio.seen_through(self._storage.run(create)))
            has_uppers = any(layer.uppers for layer in new)
            made = await self.packers.run(
                "layer", uid, requests, grant=grant, reads_overlays=has_uppers
            )
            await aio.seen_through(self._storage.run(name_blobs))
        return made


def _layers_for(
    tree: OwnTree, base: Base, fixed: int, merge: Merge, held: contextlib.ExitStack
) -> list[_NewLayer]:
    """Returns what to pack of a tree, whose lowest `fixed` layers must stay. This blocks."""
    chain = base.files.layers.get(tree.name, ())
    whole = _NewLayer(tree.name, (), tree.directory, skipped=tree.generated)
    if tree.upper is None or not tree.lower:
        return [whole]
    merged = merge([layers.blob(base.directory, id_).stat().st_size for id_ in chain[fixed:]])
    if not are_apart(tree.lower, chain, merged):
        if tree.name != ROOT:
            return [whole]
        merged = 0
    uppers = [*open_top_layers(tree.lower, merged, held), tree.upper]
    changes = _NewLayer(
        tree.name, chain[: len(chain) - merged], tree.directory, uppers, tree.generated
    )
    if chain:
        return [changes]
    (image,) = open_top_layers(tree.lower, 1, held)
    return [_NewLayer(ROOT, (), image, is_image=True), changes]


def are_apart(lower: Layers, chain: Sequence[str], count: int) -> bool:
    """Says whether the cache has so many of the top layers each by itself, and not flattened."""
    return len(lower.paths) > count or len(lower.paths) == len(chain)


def open_top_layers(lower: Layers, count: int, held: contextlib.ExitStack) -> list[int]:
    top = lower.paths[len(lower.paths) - count :]
    return [held.enter_context(writes.opened(f"{lower.directory}/{p}", os.O_PATH)) for p in top]
