"""Loads bwrap-profiles/ and fits each profile to this machine."""

import glob
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import nodeagent
from nodeagent.model.decode import load
from nodeagent.model.plan import MountKind, PlannedMount
from nodeagent.model.profile import Profile
from nodeagent.model.spec import Tier
from nodeagent.supervisor.backends.seccomp import allow_filter, guard_filter


@dataclass(frozen=True)
class ReadyProfile:
    """A ready profile has its paths found on this machine, and its seccomp filters compiled."""

    tier: Tier
    user_namespaces: bool
    system: tuple[PlannedMount, ...]
    withheld: tuple[str, ...]
    """The calls that a sandbox loses if it can write to the host."""
    filters: tuple[bytes, ...]
    filters_withholding: tuple[bytes, ...]
    setuid_guard: bytes
    """The only filter for gVisor, which writes its sandbox's files and needs many other calls."""

    def filters_for(self, mounts: Iterable[PlannedMount]) -> tuple[bytes, ...]:
        writes_to_host = any(mount.kind is MountKind.HOST and mount.writable for mount in mounts)
        return self.filters_withholding if writes_to_host else self.filters


def load_profiles() -> dict[str, ReadyProfile]:
    package = Path(nodeagent.__file__).parent
    # Inside the package in a wheel, and beside it in a checkout.
    paths = [*package.glob("bwrap-profiles/*.yaml")] or package.glob("../bwrap-profiles/*.yaml")
    written = {path.stem: load(Profile, path) for path in sorted(paths)}

    def whole(profile: Profile) -> Profile:
        return profile.on_top_of(whole(written[profile.extends])) if profile.extends else profile

    return {name: _fit(whole(profile)) for name, profile in written.items()}


def _fit(profile: Profile) -> ReadyProfile:
    paths = [path for pattern in profile.system for path in sorted(glob.glob(pattern))]
    system = tuple(_system_mount(path) for path in paths if os.path.exists(path))
    withheld, guards = profile.allow_without_host_workspace, guard_filter(profile.guards)
    strict = allow_filter(profile.allow)
    whole = allow_filter(profile.allow + withheld) if withheld else strict
    return ReadyProfile(
        profile.tier,
        profile.user_namespaces,
        system,
        withheld,
        (whole, guards),
        (strict, guards),
        guard_filter({"": profile.guards["setuid files"]}),
    )


def _system_mount(path: str) -> PlannedMount:
    real = os.path.realpath(path)
    is_link = real != path and real.startswith("/usr/")
    return PlannedMount(
        MountKind.LINK if is_link else MountKind.SYSTEM,
        path,
        real,
        is_file=os.path.isfile(real) and not is_link,
    )
