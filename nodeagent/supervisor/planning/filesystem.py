"""Plans the filesystem that a sandbox will see."""

from pathlib import Path

from nodeagent.linux.mountinfo import is_within, rebase
from nodeagent.model.errors import InvalidInputError, RefusedError, quoted
from nodeagent.model.plan import (
    CA_BUNDLE,
    HOME,
    JAVA_TRUST_STORE,
    PROXY_DIR,
    RUN,
    WORKSPACE,
    MountKind,
    PlannedMount,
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
    HOME,
    WORKSPACE,
    PROXY_DIR,
    "/proc",
    CA_BUNDLE,
    JAVA_TRUST_STORE,
)


def plan_mounts(
    workload: Workload, profile: ReadyProfile, host: Host, survey: Survey
) -> tuple[PlannedMount, ...]:
    spec, agent, session = workload.spec, workload.agent, workload.session
    is_kept = agent and not spec.ephemeral
    workspace = _own_directory(WORKSPACE, host.volume.workspace(agent) if is_kept else None)
    home = _own_directory(HOME, host.volume.home(agent, session) if session else None)
    if spec.workspace:
        source = _source(spec.workspace, "workspace", host, survey, writable=True)
        workspace = PlannedMount(MountKind.HOST, WORKSPACE, source, writable=True)
    system = () if spec.image else profile.system
    image = survey.image.name if survey.image else spec.image
    own = [*(_own_directory(at, None) for at in _TEMPORARY), home, workspace]
    if spec.user is User.ROOT:  # As in Docker, only what must be kept hides the image's files.
        saved = {PLACES[tree] for tree, layers in survey.saved.layers.items() if layers}
        kept = (each for each in own if each.kind is not MountKind.TEMPORARY or each.at in saved)
        own = [own[0], *kept]
    asked = _read_only_mounts(spec, (*system, *own), host, survey)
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


def _usual_links(asked: list[PlannedMount]) -> list[PlannedMount]:
    return [
        PlannedMount(MountKind.LINK, at, target)
        for at, target in _LINKS.items()
        if not any(is_within(mount.at, at) for mount in asked)
    ]


def _own_directory(at: str, on_volume: Path | None) -> PlannedMount:
    kind = MountKind.VOLUME if on_volume else MountKind.TEMPORARY
    return PlannedMount(kind, at, str(on_volume or ""), writable=True)


def _read_only_mounts(
    spec: Spec, present: tuple[PlannedMount, ...], host: Host, survey: Survey
) -> list[PlannedMount]:
    planned: list[PlannedMount] = []
    outermost_first = sorted(enumerate(spec.mounts or ()), key=lambda e: e[1].at or e[1].path)
    for index, mount in outermost_first:
        field, at = f"mounts[{index}]", str(mount.at or mount.path)
        source = _source(mount.path, f"{field}.path", host, survey, writable=False)
        if _is_kernel_path(at) or is_within(at, PROXY_DIR) or _covers_own_place(at):
            problem = f"{quoted(at)} is the sandbox's own; mount it elsewhere with `at`"
            raise InvalidInputError(problem, field=field)
        # No mount point can be made in a directory of the host, and one may be a planted link.
        hosts = (other for other in (*present, *planned) if other.kind is not MountKind.TEMPORARY)
        outer = next((other for other in hosts if is_within(at, other.at)), None)
        if outer is None:
            planned.append(
                PlannedMount(
                    MountKind.HOST, at, source, is_file=not survey.paths[mount.path].is_directory
                )
            )
        elif outer.writable or rebase(at, outer.at, outer.source) not in (source, mount.path):
            problem = f"{quoted(at)} lies in the mount at {outer.at}; mount it elsewhere with `at`"
            raise InvalidInputError(problem, field=field)
    return planned


def _covers_own_place(at: str) -> bool:
    return any(is_within(place, at) for place in _OWN_PLACES)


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
        raise RefusedError(problem, field=field)


def _require_unexposed(path: str, real: str, field: str, survey: Survey, *, writable: bool) -> None:
    if exposed := exposed_by(real, survey.protected | (survey.read_only if writable else {})):
        problem = (
            f"{quoted(path)} would expose {exposed}; mount a directory apart from it, or move it"
        )
        raise RefusedError(problem, field=field)


def _source(path: str, field: str, host: Host, survey: Survey, *, writable: bool) -> str:
    found = survey.paths[path]
    # First, so that a caller learns nothing about the paths that it may not mount.
    _require_root(path, found.real, field, host, writable=writable)
    if found.problem or (writable and not found.is_directory):
        problem = found.problem or "is not a directory"
        raise InvalidInputError(f"{quoted(path)} {problem}", field=field)
    _require_unexposed(path, found.real, field, survey, writable=writable)
    if _is_kernel_path(found.real):
        raise RefusedError(f"{quoted(path)} is the kernel's, and is never mounted", field=field)
    return found.real
