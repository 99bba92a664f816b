"""The sandbox spec: what a caller asks for. docs/spec.md describes each field."""

import posixpath
import re
from typing import Self

import msgspec
from msgspec.structs import astuple

from nodeagent.model.decode import HostPath
from nodeagent.model.enums import UNKNOWN_VALUE, OpenEnum
from nodeagent.model.errors import InvalidInputError, quoted
from nodeagent.model.globs import WorkspaceGlob
from nodeagent.model.hosts import HostPattern, normal_host, split_port
from nodeagent.model.labels import Labels, require_few
from nodeagent.model.names import ImageName, Name, SnapshotName
from nodeagent.model.units import MI, Cores, Count, Duration, Size

MAX_RULES = 20_000
NEW_CHANGES = "new"
"""As a spec's `changes`, this starts from none of those that are held."""
_MOST_ENTRIES = {
    "egress": MAX_RULES,
    "mounts": 256,
    "credentials": 64,
    "harnesses": 64,
    "hide": 2000,
    "protect": 2000,
}


class Section(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A section is a mapping in a spec, config or profile file."""


class Tier(OpenEnum):
    """A tier names the strength of a sandbox's boundary. `untrusted` is the strongest."""

    TRUSTED = "trusted"
    STANDARD = "standard"
    UNTRUSTED = "untrusted"
    UNKNOWN = UNKNOWN_VALUE

    def weaker_than(self, other: "Tier") -> bool:
        return _STRENGTH[self] < _STRENGTH[other]


_STRENGTH = {Tier.TRUSTED: 1, Tier.STANDARD: 2, Tier.UNTRUSTED: 3}


class User(OpenEnum):
    """This says who a sandbox's commands are inside it. On the host neither has a privilege."""

    AGENT = "agent"
    ROOT = "root"
    UNKNOWN = UNKNOWN_VALUE


class UserName(str):
    """This is the name of a sandbox's ordinary user."""

    @classmethod
    def parse(cls, text: str) -> Self:
        if not re.fullmatch("[a-z_][a-z0-9_-]{0,31}", text):
            raise ValueError(f"{quoted(text)}: use up to 32 small letters, digits, '_' and '-'")
        if text in ("root", "nobody", "nogroup"):
            raise ValueError(f"{quoted(text)} is taken inside the sandbox; choose another name")
        return cls(text)


class EnvName(str):
    """This is the name of an environment variable."""

    @classmethod
    def parse(cls, text: str) -> Self:
        if not text or "=" in text:
            raise ValueError(f"{quoted(text)} cannot name a variable; write NAME: value")
        return cls(text)


class SandboxPath(str):
    """This is an absolute path inside a sandbox."""

    @classmethod
    def parse(cls, text: str) -> Self:
        if not text.startswith("/"):
            raise ValueError(f"{quoted(text)} is relative; write an absolute path")
        return cls(posixpath.normpath("/" + text.lstrip("/")))


# Below these a sandbox cannot start, or the kernel refuses the value.
_LEAST = {"memory": Size(8 * MI), "pids": Count(4), "cpus": Cores(0.01), "disk": Size(MI)}


class Limits(Section, frozen=True):
    """Limits cap a sandbox's memory, processes, CPU time and disk space."""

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
    """A mount shows a path of the node inside a sandbox. It is read-only unless `writable`."""

    path: HostPath
    at: SandboxPath | None = None
    writable: bool | None = None


class Method(str):
    """This is an HTTP method, in upper case."""

    @classmethod
    def parse(cls, text: str) -> Self:
        if not re.fullmatch("[A-Za-z][A-Za-z_-]{0,31}", text):
            raise ValueError(f"{quoted(text)} is not a method; write one like GET")
        return cls(text.upper())


class PathGlob(str):
    """This is a pattern for URL paths: `*` is part of a segment, and `**` any number of them."""

    @classmethod
    def parse(cls, text: str) -> Self:
        segments = text.split("/")[1:]
        if not text.startswith("/") or len(text) > 1024:
            raise ValueError(f'{quoted(text)} is not a path; write one like "/repos/**"')
        if "?" in text or "#" in text:
            raise ValueError(f"{quoted(text)}: paths are judged without the query; remove it")
        if "//" in text or {".", ".."} & set(segments):
            raise ValueError(f"{quoted(text)} has an empty or a dot segment; remove it")
        if any("**" in segment and segment != "**" for segment in segments):
            raise ValueError(f'{quoted(text)}: ** is a whole segment, as in "/repos/**"')
        return cls(text)


class Rule(Section, frozen=True):
    """A rule allows or denies egress to a host, or only to some of its methods and paths."""

    allow: HostPattern | None = None
    deny: HostPattern | None = None
    methods: tuple[Method, ...] | None = None
    paths: tuple[PathGlob, ...] | None = None
    inspect: bool | None = None
    websocket: bool | None = None
    use: Name | None = None
    """With this alone, it stands for the rules of one of the config's `rule_sets`."""

    def __post_init__(self) -> None:
        if self.use:
            if any(each is not None for each in astuple(self)[:-1]):
                raise InvalidInputError("takes no other key; make it a rule by itself", field="use")
        elif (self.allow is None) == (self.deny is None):
            raise InvalidInputError("a rule needs either allow or deny, like {allow: example.com}")
        for name in ("methods", "paths"):
            if getattr(self, name) == ():
                raise InvalidInputError("is empty; to match all, remove the key", field=name)
        for name in ("inspect", "websocket"):
            if self.deny and getattr(self, name):
                raise InvalidInputError("is for an allow rule; remove it", field=name)
        if self.inspect is False and self.is_conditional:
            raise InvalidInputError("methods and paths need it; remove it", field="inspect")

    @property
    def pattern(self) -> str:
        return self.allow or self.deny or ""

    @property
    def is_conditional(self) -> bool:
        """Whether it matches only some of the requests to its host."""
        return bool(self.methods or self.paths)

    @property
    def governs(self) -> bool:
        """Whether the proxy must read the requests to its host."""
        return self.is_conditional or bool(self.inspect)

    @property
    def condition_count(self) -> int:
        return len(self.methods or ()) + len(self.paths or ())

    def abridged(self, length: int) -> str:
        """Returns the start of `str(rule)`, at a cost that does not grow with the rule."""
        return self._text(length // 2)[:length]

    def __str__(self) -> str:
        return self._text(None)

    def _text(self, most: int | None) -> str:
        if self.use:
            return f"use: {self.use}"
        conditions = (*(self.methods or ())[:most], *(self.paths or ())[:most])
        flags = (name for name in ("inspect", "websocket") if getattr(self, name))
        return " ".join(["allow:" if self.allow else "deny:", self.pattern, *conditions, *flags])


class Prefix(str):
    """This is the start of a credential's placeholder."""

    @classmethod
    def parse(cls, text: str) -> Self:
        if not re.fullmatch("[A-Za-z0-9._-]{0,64}", text):
            raise ValueError(f"{quoted(text)}: use up to 64 letters, digits, '.', '_' and '-'")
        return cls(text)


class Credential(Section, frozen=True):
    """A credential is a variable with a placeholder, which the proxy swaps for a secret."""

    env: EnvName
    secret: str
    prefix: Prefix = Prefix("nodeagent-placeholder-")


class BaseUrl(str):
    """This is the URL of a model's API, with no login, query or final slash."""

    @classmethod
    def parse(cls, text: str) -> Self:
        if not re.fullmatch(r"https?://[^/?#@\s]+(/[^?#\s]*)?", text):
            # Without the text, which may hold a key.
            raise ValueError("write a URL like https://llm.example.com/v1, with no login or query")
        url = cls(text.rstrip("/"))
        url.split_up()
        return url

    def split_up(self) -> tuple[str, int, str]:
        """Returns its host, its port and its path."""
        place, slash, path = self.partition("://")[2].partition("/")
        host, port = split_port(place)
        return normal_host(host), port or (443 if self.is_secure else 80), slash + path

    @property
    def is_secure(self) -> bool:
        return self.startswith("https:")


class HarnessKind(OpenEnum):
    """A harness's kind says which program it is, and so how its output is read."""

    CODEX = "codex"
    CLAUDE = "claude"
    COMMAND = "command"
    ACP = "acp"
    GEMINI = "gemini"
    OPENCODE = "opencode"
    UNKNOWN = UNKNOWN_VALUE


_ALWAYS_IMPLIED = (HarnessKind.CODEX, HarnessKind.CLAUDE)
"""Under any other name, a harness that has a `command` is of the kind `command`."""


class Approvals(OpenEnum):
    """This says what becomes of a harness's request to use a tool. `deny` is the strictest."""

    ALLOW = "allow"
    ASK = "ask"
    DENY = "deny"
    UNKNOWN = UNKNOWN_VALUE

    def looser_than(self, other: "Approvals") -> bool:
        return [*Approvals].index(self) < [*Approvals].index(other)


class ServerUrl(BaseUrl):
    """This is the URL of an MCP server. It keeps a final slash, which some servers need."""

    @classmethod
    def parse(cls, text: str) -> Self:
        super().parse(text)
        return cls(text)


class McpServer(Section, frozen=True):
    """An MCP server gives a harness tools. It is a program in the sandbox, or is at a URL."""

    command: tuple[str, ...] | None = None
    env: dict[EnvName, str] = msgspec.field(default_factory=dict)
    url: ServerUrl | None = None
    secret: str | None = None

    def __post_init__(self) -> None:
        if (self.command is None) == (self.url is None):
            raise InvalidInputError("an MCP server needs either command or url")
        if self.command is not None and not (self.command and self.command[0]):
            raise InvalidInputError("is empty; name a program to run", field="command")
        if self.env and self.url:
            raise InvalidInputError("is for a server with a command; remove it", field="env")
        if self.secret and self.command:
            problem = "is for a server with a url; a program gets the spec's `credentials`"
            raise InvalidInputError(problem, field="secret")


class Harness(Section, frozen=True):
    """A harness is an agent program, with its model, that can run the turns of a session."""

    kind: HarnessKind | None = None
    model: str | None = None
    base_url: BaseUrl | None = None
    secret: str | None = None
    command: tuple[str, ...] | None = None
    approvals: Approvals | None = None
    approval_timeout: Duration | None = None
    instructions: str | None = None
    project_instructions: bool | None = None
    mcp_servers: dict[Name, McpServer] = msgspec.field(default_factory=dict)

    def kind_as(self, name: str) -> HarnessKind:
        implied = _ALWAYS_IMPLIED if self.command else HarnessKind
        return self.kind or next((each for each in implied if each == name), HarnessKind.COMMAND)

    def check(self, name: str) -> None:
        field, kind = f"harnesses.{name}", self.kind_as(name)
        if self.command is not None and not (self.command and self.command[0]):
            raise InvalidInputError("is empty; name a program to run", field=f"{field}.command")
        if kind is HarnessKind.COMMAND and not self.command:
            problem = "needs a command, or a kind of codex, claude, gemini or opencode"
            raise InvalidInputError(problem, field=field)
        if kind is HarnessKind.ACP and not self.command:
            problem = "is missing; name the program that speaks the protocol"
            raise InvalidInputError(problem, field=f"{field}.command")
        if kind not in (HarnessKind.COMMAND, HarnessKind.ACP) and not self.model:
            raise InvalidInputError("is missing; add it", field=f"{field}.model")


class Budget(Section, frozen=True):
    """A budget caps the model tokens that one sandbox may use, as the proxy counts them."""

    tokens: Count


class Spec(Section, frozen=True):
    """A spec is all that a caller asks of a sandbox, apart from its command."""

    profile: str | None = None
    tier: Tier | None = None
    image: ImageName | None = None
    limits: Limits = Limits()
    timeout: Duration | None = None
    idle_timeout: Duration | None = None
    env: dict[EnvName, str] = msgspec.field(default_factory=dict)
    workspace: HostPath | None = None
    mounts: tuple[Mount, ...] | None = None
    socket_only: bool | None = None
    egress: tuple[Rule, ...] | None = None
    credentials: tuple[Credential, ...] | None = None
    harnesses: dict[Name, Harness] = msgspec.field(default_factory=dict)
    user: User | None = None
    cwd: SandboxPath | None = None
    labels: Labels = msgspec.field(default_factory=dict)
    ephemeral: bool | None = None
    snapshot: SnapshotName | None = None
    hibernate: bool | None = None
    hide: tuple[WorkspaceGlob, ...] | None = None
    protect: tuple[WorkspaceGlob, ...] | None = None
    same_path: bool | None = None
    review: bool | None = None
    changes: Name | None = None
    budget: Budget | None = None
    user_name: UserName | None = None
    awake_timeout: Duration | None = None
    awake_timeout_hibernates: bool | None = None
    explicit_wake: bool | None = None

    def __post_init__(self) -> None:
        require_few(self.labels)
        if self.ephemeral and self.workspace:
            problem = "asks for a temporary workspace, and `workspace` for another; keep one"
            raise InvalidInputError(problem, field="ephemeral")
        for name, most in _MOST_ENTRIES.items():
            if len(getattr(self, name) or ()) > most:
                raise InvalidInputError(f"has more than the limit of {most:,} entries", field=name)


class Workload(msgspec.Struct, frozen=True):
    """A workload is a command with its spec, its agent and session, and its caller."""

    command: tuple[str, ...] = ()
    spec: Spec = msgspec.field(default_factory=Spec)
    agent: str = ""
    session: str = ""
    actor: str = ""
    """The caller who asks, as the audit trail names them."""
    uses_entry_point: bool = False
    """Whether an image's own entry point and default command apply."""
    first_in_path: tuple[str, ...] = ()
    """Directories that are searched for programs before those of the image or the node."""
    may_hibernate: bool = False
    """Whether the sandbox is on its own, and not part of a call or a turn that waits for it."""
