"""The sandbox spec: what a caller asks for. docs/spec.md describes each field."""

import enum
import os
from typing import Self

import msgspec

from nodeagent.model.decode import HostPath
from nodeagent.model.errors import InvalidInputError, UnsupportedError, quoted
from nodeagent.model.hosts import HostPattern
from nodeagent.model.units import MI, Cores, Count, Duration, Size

MAX_RULES = 20_000
MAX_MOUNTS = 64


class Section(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A mapping in a file."""

    def refuse_unsupported(self, *names: str, within: str = "") -> None:
        for name in names:
            if getattr(self, name) not in (None, False, {}):
                raise UnsupportedError.of(within + name)


class Tier(enum.StrEnum):
    """From the weakest boundary to the strongest."""

    TRUSTED = "trusted"
    STANDARD = "standard"
    UNTRUSTED = "untrusted"

    def weaker_than(self, other: "Tier") -> bool:
        return list(Tier).index(self) < list(Tier).index(other)


class EnvName(str):
    @classmethod
    def parse(cls, text: str) -> Self:
        if not text or "=" in text:
            raise ValueError(f"{quoted(text)} cannot name a variable; write NAME: value")
        return cls(text)


class SandboxPath(str):
    """An absolute path inside a sandbox."""

    @classmethod
    def parse(cls, text: str) -> Self:
        if not text.startswith("/"):
            raise ValueError(f"{quoted(text)} is relative; write an absolute path")
        return cls(os.path.normpath("/" + text.lstrip("/")))


# Below these a sandbox cannot start, or the kernel refuses the value.
_LEAST = {"memory": Size(8 * MI), "pids": Count(4), "cpus": Cores(0.01), "disk": Size(MI)}


class Limits(Section, frozen=True):
    memory: Size | None = None
    pids: Count | None = None
    cpus: Cores | None = None
    disk: Size | None = None

    def __post_init__(self) -> None:
        for name, least in _LEAST.items():
            value = getattr(self, name)
            if value is not None and value < least:
                problem = f"{value} is too little; give at least {least}"
                if isinstance(value, Size) and value < 100_000:
                    problem += " (a size with no unit is in bytes)"
                raise InvalidInputError(problem, field=name)


class Mount(Section, frozen=True):
    path: HostPath
    at: SandboxPath | None = None


class Rule(Section, frozen=True):
    allow: HostPattern | None = None
    deny: HostPattern | None = None
    methods: tuple[str, ...] | None = None
    paths: tuple[str, ...] | None = None
    inspect: bool | None = None

    def __post_init__(self) -> None:
        if (self.allow is None) == (self.deny is None):
            raise InvalidInputError("a rule needs either allow or deny, like {allow: example.com}")

    @property
    def pattern(self) -> str:
        return self.allow or self.deny or ""

    def __str__(self) -> str:
        return f"{'allow' if self.allow else 'deny'}: {self.pattern}"


def refuse_unsupported_rules(rules: tuple[Rule, ...] | None) -> None:
    for index, rule in enumerate(rules or ()):
        rule.refuse_unsupported("methods", "paths", "inspect", within=f"egress[{index}].")


class Credential(Section, frozen=True):
    env: EnvName
    secret: str


class Harness(Section, frozen=True):
    kind: str | None = None
    model: str | None = None
    base_url: str | None = None
    secret: str | None = None
    command: tuple[str, ...] | None = None


class Spec(Section, frozen=True):
    profile: str | None = None
    tier: Tier | None = None
    image: str | None = None
    limits: Limits = Limits()
    timeout: Duration | None = None
    idle_timeout: Duration | None = None
    env: dict[EnvName, str] = msgspec.field(default_factory=dict)
    workspace: HostPath | None = None
    mounts: tuple[Mount, ...] | None = None
    socket_only: bool | None = None
    egress: tuple[Rule, ...] | None = None
    credentials: tuple[Credential, ...] | None = None
    harnesses: dict[str, Harness] = msgspec.field(default_factory=dict)

    def __post_init__(self) -> None:
        for name, most in (("egress", MAX_RULES), ("mounts", MAX_MOUNTS)):
            if len(getattr(self, name) or ()) > most:
                raise InvalidInputError(f"has more than the limit of {most:,} entries", field=name)


class Workload(msgspec.Struct, frozen=True):
    """What to run, as whom, and under which spec."""

    command: tuple[str, ...] = ()
    spec: Spec = msgspec.field(default_factory=Spec)
    agent: str = ""
    session: str = ""
