"""Plans which paths a sandbox cannot read or change, and refuses what would get round that."""

import posixpath
from collections.abc import Iterator, Sequence

from nodeagent.linux.mountinfo import is_within, rebase
from nodeagent.model.errors import RefusedError, quoted
from nodeagent.model.globs import WorkspaceGlob
from nodeagent.model.host_code import IN_A_GIT_DIR
from nodeagent.model.plan import HIDE, KEEP, PROTECT, MountKind, PlannedGuard, PlannedMount
from nodeagent.model.spec import Spec
from nodeagent.supervisor.backends.profiles import ReadyProfile
from nodeagent.supervisor.planning.filesystem import repository_outside, workspace_place
from nodeagent.supervisor.planning.host import Survey

Mounts = Sequence[PlannedMount]


def plan_guards(
    spec: Spec, mounts: Mounts, profile: ReadyProfile, survey: Survey
) -> tuple[PlannedGuard, ...]:
    at = workspace_place(spec, survey)
    guards = [
        PlannedGuard(kind, at, str(glob))
        for kind, globs in ((HIDE, spec.hide), (PROTECT, spec.protect))
        for glob in globs or ()
    ]
    if guards and spec.workspace:
        _refuse_shadows(guards[0].kind, mounts, survey.paths[spec.workspace].real, at)
    of_repository = _of_repository_outside(spec, mounts, survey)
    field = guards[0].kind if guards else "same_path" if of_repository else "mounts"
    guards += [*of_repository, *_of_read_only_mounts(mounts)]
    if guards and profile.user_namespaces:
        problem = (
            "cannot guard a path under a profile that lets the sandbox make mounts of its own; "
            "use the standard or the untrusted tier"
        )
        raise RefusedError(problem, field=field)
    if spec.workspace:
        _refuse_ways_round(spec, mounts, survey.paths[spec.workspace].real, at, survey)
    return (*guards, *_of_other_worktrees(spec, mounts, survey))


def _of_repository_outside(spec: Spec, mounts: Mounts, survey: Survey) -> list[PlannedGuard]:
    """No one named it, so the sandbox may commit there, but leave nothing for the host to run."""
    common, git = repository_outside(spec, survey), survey.git
    if not any(each.at == common and each.writable for each in mounts):
        return []
    globs = [*IN_A_GIT_DIR, "modules"]
    records = [f"worktrees/{name}" for name in git.worktrees]
    if git.own != common:
        records.append(own := posixpath.relpath(git.own, common))
        globs.append(WorkspaceGlob.of(f"{own}/gitdir"))
    names = ("commondir", "config.worktree", "modules")
    globs += [WorkspaceGlob.of(f"{record}/{name}") for record in records for name in names]
    own_pointer = PlannedGuard(PROTECT, workspace_place(spec, survey), ".git")
    return [own_pointer, *(PlannedGuard(PROTECT, common, str(glob)) for glob in globs)]


def _of_read_only_mounts(mounts: Mounts) -> Iterator[PlannedGuard]:
    """A read-only mount over its own place in a writable one is meant to protect that place."""
    for mount, outer in _read_only_within_writable(mounts):
        if rebase(mount.source, outer.source, outer.at) == mount.at:
            glob = WorkspaceGlob.of(posixpath.relpath(mount.at, outer.at))
            yield PlannedGuard(PROTECT, outer.at, str(glob))


def _of_other_worktrees(spec: Spec, mounts: Mounts, survey: Survey) -> Iterator[PlannedGuard]:
    """git prunes the record of each worktree that it cannot find."""
    git, at = survey.git, workspace_place(spec, survey)
    is_outside = git.common == repository_outside(spec, survey)
    within, prefix = (git.common, "") if is_outside else (at, ".git/")
    if any(each.at == within and is_within(git.common, each.source) for each in mounts):
        for name, place in sorted(git.worktrees.items()):
            if not is_within(place, at):
                glob = WorkspaceGlob.of(f"{prefix}worktrees/{name}/gitdir")
                yield PlannedGuard(KEEP, within, str(glob))


def _refuse_shadows(field: str, mounts: Mounts, source: str, at: str) -> None:
    """No glob matches what a mount in the workspace lies over, so no other mount may show that."""
    hosts = [each for each in mounts if each.kind is MountKind.HOST and each.at != at]
    for inner in (each for each in hosts if is_within(each.at, at)):
        beneath = rebase(inner.at, at, source)
        for other in hosts:
            shows_it = is_within(beneath, other.source) or is_within(other.source, beneath)
            is_in_place = is_within(at, other.at) and rebase(at, other.at, other.source) == source
            is_in_place |= is_within(other.at, at) and rebase(other.at, at, source) == other.source
            if shows_it and not is_in_place:
                problem = f"cannot guard what lies beneath the mount at {quoted(inner.at)}"
                raise RefusedError(f"{problem}, which {quoted(other.at)} shows", field=field)


def _refuse_ways_round(spec: Spec, mounts: Mounts, source: str, at: str, survey: Survey) -> None:
    if spec.review and survey.mounted_in_workspace:
        problem = f"cannot hold writes to the filesystem at {quoted(survey.mounted_in_workspace)}"
        raise RefusedError(f"{problem}, which is mounted in the workspace", field="review")
    for mount in (each for each in mounts if each.at != at and each.source):
        if not (is_within(source, mount.source) or is_within(mount.source, source)):
            continue
        if spec.review and mount.writable and mount.kind is MountKind.HOST:
            problem = f"the writable mount of {quoted(mount.source)} would get round it"
            raise RefusedError(f"{problem}; make that read-only", field="review")
        if spec.hide and mount.kind is MountKind.SYSTEM and at != source:
            problem = f"every sandbox also sees the workspace in {mount.at}; add `same_path`"
            raise RefusedError(problem, field="hide")


def warnings(spec: Spec, mounts: Mounts, survey: Survey) -> Iterator[str]:
    for mount, outer in _read_only_within_writable(mounts):
        place, name = rebase(mount.source, outer.source, outer.at), quoted(mount.source)
        if not any(each.at == place for each in mounts if not each.writable):
            yield (
                f"the read-only mount of {name} protects nothing, since the same files are "
                f"writable at {quoted(place)}; use `protect`"
            )
    if survey.git.common and not is_within(
        survey.git.common, survey.paths[str(spec.workspace)].real
    ):
        if not spec.same_path:
            yield "the workspace is a git worktree or a submodule, so git needs `same_path` there"
        elif spec.review:
            yield "with `review`, a repository outside the workspace is read-only, so commits fail"


def _read_only_within_writable(mounts: Mounts) -> Iterator[tuple[PlannedMount, PlannedMount]]:
    hosts = [each for each in mounts if each.kind is MountKind.HOST]
    for outer in (each for each in hosts if each.writable):
        for mount in hosts:
            if not mount.writable and is_within(mount.source, outer.source):
                yield mount, outer
