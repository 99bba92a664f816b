"""Loads bwrap-profiles/ and fits each profile to this machine."""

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

    def __init__(self, profile: Profile) -> None:
        paths = [path for pattern in profile.system for path in sorted(glob.glob(pattern))]
        self.tier = profile.tier
        self.user_namespaces = profile.user_namespaces
        self.system = tuple(_system_mount(path) for path in paths if os.path.exists(path))
        self.withheld = profile.allow_without_host_workspace
        """The calls that a sandbox loses if it can write to the host."""
        self._guards = profile.guards
        self._guard_filter = guard_filter(*profile.guards.values())
        self._strict = self._whole = allow_filter(profile.allow)
        if self.withheld:
            self._whole = allow_filter(profile.allow + self.withheld)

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

    return {name: ReadyProfile(whole(profile)) for name, profile in written.items()}


def _system_mount(path: str) -> PlannedMount:
    real = os.path.realpath(path)
    is_link = real != path and real.startswith("/usr/")
    return PlannedMount(
        MountKind.LINK if is_link else MountKind.SYSTEM,
        path,
        real,
        is_file=os.path.isfile(real) and not is_link,
    )
