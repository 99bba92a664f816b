"""A profile: what a sandbox sees of the system and may ask of the kernel.

The files of bwrap-profiles/ describe each field.
"""

import msgspec

from nodeagent.model.spec import SandboxPath, Section, Tier


class Condition(Section, frozen=True):
    argument: int
    has_any: tuple[str, ...] = ()
    is_any: tuple[str, ...] = ()
    is_none: tuple[str, ...] = ()


class Guard(Section, frozen=True):
    calls: tuple[str, ...]
    when: tuple[Condition, ...] = ()
    error: str = "EPERM"


class Profile(Section, frozen=True):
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
