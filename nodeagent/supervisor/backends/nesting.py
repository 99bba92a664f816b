"""Says which of a plan's mounts and guards the launcher makes, before the backend runs.

A backend would follow a link on its way to a mount point, and a sandbox may have planted one in any
directory that outlasts it. So whatever lies within such a directory is left to the launcher.
"""

import os
import posixpath
from collections.abc import Callable

from nodeagent.ipc.guards import MOUNT, Cover, GuardGlob, Guards, View
from nodeagent.ipc.launcher import STAGED_ROOT
from nodeagent.linux.mountinfo import is_within, rebase
from nodeagent.model.plan import KEEP, MountKind, Plan, PlannedMount

STAGED_KINDS = (MountKind.HOST, MountKind.VOLUME)


def outer_mounts(plan: Plan, mount: PlannedMount) -> list[PlannedMount]:
    """Returns those that it lies in, from the first writable one inwards."""
    around = [
        each
        for each in plan.mounts
        if each.kind in STAGED_KINDS and each.at != mount.at and is_within(mount.at, each.at)
    ]
    return next((around[index:] for index, each in enumerate(around) if each.writable), [])


def is_nested(plan: Plan, mount: PlannedMount) -> bool:
    return mount.kind in STAGED_KINDS and bool(outer_mounts(plan, mount))


def has_boundaries(plan: Plan) -> bool:
    """Says whether the sandbox must be unable to remove a mount point of the launcher's."""
    has_guards = any(each.kind != KEEP for each in plan.guards)
    return has_guards or any(is_nested(plan, each) for each in plan.mounts)


def guards_of(plan: Plan, staged: Callable[[PlannedMount], str]) -> Guards | None:
    if not (plan.guards or has_boundaries(plan)):
        return None
    views: dict[str, View] = {}
    covers = []
    for mount in (each for each in plan.mounts if each.kind in STAGED_KINDS):
        outers = outer_mounts(plan, mount)
        top = outers[0] if outers else mount
        place = rebase(mount.at, top.at, staged(top))
        if outers:
            path = os.fsencode(posixpath.relpath(mount.at, outers[-1].at))
            outer = [*views].index(outers[-1].at)
            covers.append(Cover(MOUNT, outer, path, staged(mount), mount.is_file))
        is_held = plan.review and mount.at == plan.workspace
        views[mount.at] = View(
            place, mount.source, staged(top), mount.writable, not is_held, mount.at, is_held
        )
    if plan.guards and plan.workspace not in views:
        own = next((each for each in plan.mounts if each.at == plan.workspace), None)
        place = staged(own) if own else STAGED_ROOT + plan.workspace
        tree = place if own else STAGED_ROOT
        views[plan.workspace] = View(place, place, tree, True, False, plan.workspace)
    globs = (GuardGlob(each.kind, [*views].index(each.within), each.glob) for each in plan.guards)
    return Guards((*views.values(),), (*covers,), (*globs,))
