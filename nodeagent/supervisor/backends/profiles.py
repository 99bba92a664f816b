"""Loads bwrap-profiles/ and fits each profile to this machine."""

import functools
import glob
import os
from pathlib import Path

import nodeagent
from nodeagent.model.decode import load
from nodeagent.model.plan import MountKind, Plan, PlannedMount
from nodeagent.model.profile import Guard, Profile
from nodeagent.supervisor.backends import root_user
from nodeagent.supervisor.backends.seccomp import allow_filter, guard_filter

SETUID_FILES = "setuid files"
"""The name of a group of guards."""


class ReadyProfile:
    """A ready profile has its paths found on this machine, and compiles its seccomp filters."""

    def __init__(self, profile: Profile, system: tuple[PlannedMount, ...]) -> None:
        self.tier = profile.tier
        self.user_namespaces = profile.user_namespaces
        self.system = system
        self.withheld = profile.allow_without_host_workspace
        """The calls that a sandbox loses if it can write to the host."""
        self._guards = profile.guards
        self._allowed = profile.allow

    # Each takes milliseconds to compile, and a private node uses one profile at most.
    @functools.cached_property
    def _guard_filter(self) -> bytes:
        return guard_filter(*self._guards.values())

    @functools.cached_property
    def _strict(self) -> bytes:
        return allow_filter(self._allowed)

    @functools.cached_property
    def _whole(self) -> bytes:
        return allow_filter(self._allowed + self.withheld) if self.withheld else self._strict

    def filters_for(self, plan: Plan) -> tuple[bytes, ...]:
        """Returns those of a sandbox that has the node's kernel."""
        writes_to_host = any(each.kind is MountKind.HOST and each.writable for each in plan.mounts)
        if not plan.isolation.root_inside:
            return self._strict if writes_to_host else self._whole, self._guard_filter
        return (
            self._whole if root_user.may_make_setuid_files(plan) else self._strict,
            guard_filter(*self.guards_for(plan).values()),
            guard_filter(faked=root_user.FAKED_CALLS),
        )

    def guards_for(self, plan: Plan) -> dict[str, tuple[Guard, ...]]:
        return self._guards | ({SETUID_FILES: ()} if root_user.may_make_setuid_files(plan) else {})


def load_profiles() -> dict[str, ReadyProfile]:
    package = Path(nodeagent.__file__).parent
    # Inside the package in a wheel, and beside it in a checkout.
    paths = [*package.glob("bwrap-profiles/*.yaml")] or package.glob("../bwrap-profiles/*.yaml")
    written = {path.stem: load(Profile, path) for path in sorted(paths)}

    def whole(profile: Profile) -> Profile:
        return profile.on_top_of(whole(written[profile.extends])) if profile.extends else profile

    wholes = {name: whole(profile) for name, profile in written.items()}
    find = functools.cache(_system_mounts)  # Profiles mostly show the same paths.
    return {name: ReadyProfile(each, find(each.system)) for name, each in wholes.items()}


def _system_mounts(patterns: tuple[str, ...]) -> tuple[PlannedMount, ...]:
    paths = [path for pattern in patterns for path in sorted(glob.glob(pattern))]
    return tuple(_system_mount(path) for path in paths if os.path.exists(path))


def _system_mount(path: str) -> PlannedMount:
    real = os.path.realpath(path)
    is_link = real != path and real.startswith("/usr/")
    return PlannedMount(
        MountKind.LINK if is_link else MountKind.SYSTEM,
        path,
        real,
        is_file=os.path.isfile(real) and not is_link,
    )
