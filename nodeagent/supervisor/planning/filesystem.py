"""Plans the filesystem that a sandbox will see."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from nodeagent.linux.mountinfo import is_within, rebase
from nodeagent.model.errors import InvalidInputError, RefusedError, quoted
from nodeagent.model.plan import (
    CA_BUNDLE,
    JAVA_TRUST_STORE,
    PROXY_DIR,
    RUN,
    WORKSPACE,
    MountKind,
    PlannedMount,
    home_of,
)
from nodeagent.model.spec import Spec, User, Workload
from nodeagent.supervisor.backends.profiles import ReadyProfile
from nodeagent.supervisor.planning.host import Host, Survey, exposed_by
from nodeagent.supervisor.volume.saved import PLACES

_TEMPORARY = ("/dev/shm", "/tmp", "/var/tmp")
_LINKS = {"/var/run": RUN, "/var/lock": f"{RUN}/lock", "/etc/mtab": "/proc/self/mounts"}
"""A sandbox with no image has these, unless the spec mounts something in their place."""
_OWN_PLACES = (
    *_TEMPORARY,
    WORKSPACE,
    PROXY_DIR,
    "/proc",
    CA_BUNDLE,
    JAVA_TRUST_STORE,
)


class _Wanted(NamedTuple):
    """This is a mount, with the field that asks for it and its path as that was written."""

    field: str
    path: str
    mount: PlannedMount


def workspace_place(spec: Spec, survey: Survey) -> str:
    """Says where the workspace is inside the sandbox."""
    for name in ("same_path", "review"):
        if getattr(spec, name) and not spec.workspace:
            problem = "is for a directory of the node; name one as `workspace`"
            raise InvalidInputError(problem, field=name)
    if spec.changes and not spec.review:
        raise InvalidInputError("goes with `review`; add that, or remove it", field="changes")
    return survey.paths[spec.workspace].real if spec.workspace and spec.same_path else WORKSPACE


def plan_mounts(
    workload: Workload, profile: ReadyProfile, host: Host, survey: Survey
) -> tuple[PlannedMount, ...]:
    spec, agent, session = workload.spec, workload.agent, workload.session
    is_kept = agent and not spec.ephemeral
    kept_home = host.volume.home(agent, session) if session else None
    home = _own_directory(home_of(spec.user_name), kept_home)
    own = [*(_own_directory(at, None) for at in _TEMPORARY), home]
    wanted = [*_asked_for(spec, host, survey)]
    if not spec.workspace:
        own.append(_own_directory(WORKSPACE, host.volume.workspace(agent) if is_kept else None))
    elif wanted[0].mount.at == WORKSPACE:
        own.append(wanted.pop(0).mount)
    system = () if spec.image else profile.system
    image = survey.image.name if survey.image else spec.image
    if spec.user is User.ROOT:  # As in Docker, only what must be kept hides the image's files.
        saved = {PLACES[tree] for tree, layers in survey.saved.layers.items() if layers}
        kept = (each for each in own if each.kind is not MountKind.TEMPORARY or each.at in saved)
        own = [own[0], *kept]
    asked = _placed(wanted, (*system, *own), home.at)
    return (
        *([PlannedMount(MountKind.IMAGE, "/", image, writable=True)] if image else []),
        *system,
        *([] if image else [*_usual_links(asked), _own_directory(RUN, None)]),
        PlannedMount(MountKind.PROC, "/proc"),
        PlannedMount(MountKind.PROC, "/sys"),
        PlannedMount(MountKind.DEV, "/dev"),
        PlannedMount(MountKind.PROXY, PROXY_DIR),
        *own,
        *asked,
    )


def repository_outside(spec: Spec, survey: Survey) -> str:
    """Returns the repository that `same_path` mounts for a worktree or a submodule, if any."""
    common = survey.git.common
    is_needed = spec.same_path and common and not is_within(common, workspace_place(spec, survey))
    return common if is_needed else ""


def _usual_links(asked: list[PlannedMount]) -> list[PlannedMount]:
    return [
        PlannedMount(MountKind.LINK, at, target)
        for at, target in _LINKS.items()
        if not any(is_within(mount.at, at) for mount in asked)
    ]


def _own_directory(at: str, on_volume: Path | None) -> PlannedMount:
    kind = MountKind.VOLUME if on_volume else MountKind.TEMPORARY
    return PlannedMount(kind, at, str(on_volume or ""), writable=True)


def _asked_for(spec: Spec, host: Host, survey: Survey) -> Iterator[_Wanted]:
    """Yields each of the node's paths that is to be mounted, and any workspace first."""

    def mount(path: str, at: str, field: str, *, writable: bool) -> PlannedMount:
        source = mountable(path, field, host, survey, writable=writable)
        is_file = not survey.paths[path].is_directory
        return PlannedMount(MountKind.HOST, at, source, writable, is_file)

    if spec.workspace:
        workspace = mount(spec.workspace, workspace_place(spec, survey), "workspace", writable=True)
        if workspace.is_file:
            problem = f"{quoted(spec.workspace)} is not a directory"
            raise InvalidInputError(problem, field="workspace")
        yield _Wanted("same_path", workspace.source, workspace)
    places = set()
    for index, each in enumerate(spec.mounts or ()):
        field, at = f"mounts[{index}]", str(each.at or each.path)
        places.add(at)
        planned = mount(each.path, at, f"{field}.path", writable=bool(each.writable))
        yield _Wanted(field, each.path, planned)
    if (common := repository_outside(spec, survey)) and common not in places:
        planned = mount(common, common, "same_path", writable=not spec.review)
        yield _Wanted("same_path", common, planned)


def _placed(
    wanted: list[_Wanted], present: tuple[PlannedMount, ...], home: str
) -> list[PlannedMount]:
    """Returns the mounts with each after any that it lies in, less those that add nothing."""
    planned: list[PlannedMount] = []
    for field, path, mount in sorted(wanted, key=lambda each: each.mount.at):
        at, fix = mount.at, "remove it" if field == "same_path" else "mount it elsewhere with `at`"
        others = [each for each in (*present, *planned) if each.kind is not MountKind.TEMPORARY]
        around = (each for each in others if is_within(at, each.at))
        outer = max(around, key=lambda each: len(each.at), default=None)
        if _is_kernel_path(at) or is_within(at, PROXY_DIR) or _covers_own_place(at, home):
            raise InvalidInputError(f"{quoted(at)} is the sandbox's own; {fix}", field=field)
        shown = outer and rebase(at, outer.at, outer.source)
        shows_same = shown == mount.source
        if outer and not (outer.writable or mount.writable) and shown in (mount.source, path):
            continue
        # No mount point can be made in a read-only directory, and one may be a planted link.
        if outer and (outer.at == at or not (outer.writable or shows_same)):
            problem = f"{quoted(at)} lies in the mount at {outer.at}; {fix}"
            raise InvalidInputError(problem, field=field)
        planned.append(mount)
    return planned


def _covers_own_place(at: str, home: str) -> bool:
    return any(is_within(place, at) for place in (*_OWN_PLACES, home))


def _is_kernel_path(path: str) -> bool:
    inside = any(is_within(path, place) for place in ("/proc", "/sys", "/dev"))
    return inside and not path.startswith("/dev/shm/")


def require_still_mountable(mount: PlannedMount, host: Host, survey: Survey) -> None:
    """Judges a mount by where its source lay at launch, as the sandbox may have moved it since."""
    _require_root(mount.source, mount.source, "mounts", host, writable=mount.writable)
    _require_unexposed(mount.source, mount.source, "mounts", survey, writable=mount.writable)


def _require_root(path: str, real: str, field: str, host: Host, *, writable: bool) -> None:
    if host.mount_roots is not None and not any(
        is_within(real, root) and (may_write or not writable)
        for root, may_write in host.mount_roots.items()
    ):
        need = "with `writable: true` " if writable else ""
        problem = f"{quoted(path)} is not under a root {need}in `mounts` of the node's config"
        if not host.mount_roots:
            problem += "; add one, or start the node with `serve --workstation`"
        raise RefusedError(problem, field=field)


def _require_unexposed(path: str, real: str, field: str, survey: Survey, *, writable: bool) -> None:
    if exposed := exposed_by(real, survey.protected | (survey.read_only if writable else {})):
        problem = (
            f"{quoted(path)} would expose {exposed}; mount a directory apart from it, or move it"
        )
        raise RefusedError(problem, field=field)


def mountable(path: str, field: str, host: Host, survey: Survey, *, writable: bool) -> str:
    """Returns the path with its links resolved, or refuses it."""
    found = survey.paths[path]
    # First, so that a caller learns nothing about the paths that it may not mount.
    _require_root(path, found.real, field, host, writable=writable)
    if found.problem:
        raise InvalidInputError(f"{quoted(path)} {found.problem}", field=field)
    _require_unexposed(path, found.real, field, survey, writable=writable)
    if _is_kernel_path(found.real):
        raise RefusedError(f"{quoted(path)} is the kernel's, and is never mounted", field=field)
    return found.real
