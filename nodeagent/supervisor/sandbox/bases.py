"""Keeps what a sandbox starts from in place on the volume, for as long as the sandbox lives."""

import contextlib
from pathlib import Path

from nodeagent.model.errors import ConflictError
from nodeagent.model.plan import Plan
from nodeagent.supervisor.sandbox.own_files import own_trees
from nodeagent.supervisor.storage.storage import Storage
from nodeagent.supervisor.volume import snapshots
from nodeagent.supervisor.volume.saved import NOTHING, ROOT, Base, SavedFiles


def held(
    storage: Storage, plan: Plan, sandbox_id: str, planned: Base | None
) -> contextlib.AbstractAsyncContextManager[Base]:
    """`planned` is a snapshot, or a woken sandbox's own files, which its lease keeps in place."""

    def use_image() -> tuple[Base, Path]:
        image, mark = storage.images.use(plan.image, plan.team, sandbox_id)
        if f"{image.name}@{image.digest}" != plan.isolation.image:
            storage.marks.remove(mark)
            raise _replaced(image.name, "image")
        files = SavedFiles({ROOT: image.layers}, image)
        return Base(storage.layout.image(image.name, image.team), files, files.layers), mark

    if planned and planned.is_snapshot:
        return held_snapshot(storage, planned, sandbox_id)
    if plan.image and not planned:
        return storage.marked(use_image)
    return contextlib.nullcontext(planned or NOTHING)


def held_snapshot(
    storage: Storage, base: Base, user: str
) -> contextlib.AbstractAsyncContextManager[Base]:
    def use() -> tuple[Base, Path]:
        with contextlib.suppress(FileNotFoundError), contextlib.ExitStack() as unless_same:
            unless_same.callback(
                storage.marks.remove, mark := storage.marks.put(base.directory, user)
            )
            if snapshots.read(base.directory, None).files == base.files:
                unless_same.pop_all()
                return base, mark
        raise _replaced(base.directory.name, "snapshot")

    return storage.marked(use)


def trees_to_mount(plan: Plan, base: Base) -> list[str]:
    return [tree for tree in own_trees(plan) if tree == ROOT or base.files.layers.get(tree)]


def _replaced(name: str, field: str) -> ConflictError:
    return ConflictError(f"{name} was replaced during the launch; launch again", field=field)
