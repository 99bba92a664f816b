"""A profile: what a sandbox sees of the system and may ask of the kernel.

The files of bwrap-profiles/ describe each field.
"""

import msgspec

from nodeagent.model.spec import SandboxPath, Section, Tier


class Condition(Section, frozen=True):
    """A condition tests one argument of a system call."""

    argument: int
    has_any: tuple[str, ...] = ()
    is_any: tuple[str, ...] = ()
    is_none: tuple[str, ...] = ()


class Guard(Section, frozen=True):
    """A guard makes system calls fail with an error when its conditions hold."""

    calls: tuple[str, ...]
    when: tuple[Condition, ...] = ()
    error: str = "EPERM"


class Profile(Section, frozen=True):
    """A profile lists the system paths that a sandbox sees and the calls that it may make."""

    tier: Tier
    extends: str | None = None
    user_namespaces: bool = False
    system: tuple[SandboxPath, ...] = ()
    allow: tuple[str, ...] = ()
    allow_without_host_workspace: tuple[str, ...] = ()
    guards: dict[str, tuple[Guard, ...]] = msgspec.field(default_factory=dict)

    def on_top_of(self, base: "Profile") -> "Profile":
        return msgspec.structs.replace(
            self,
            system=base.system + self.system,
            allow=base.allow + self.allow,
            allow_without_host_workspace=(
                base.allow_without_host_workspace + self.allow_without_host_workspace
            ),
            guards=base.guards | self.guards,
        )
