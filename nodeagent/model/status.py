"""What a node reports about itself and its sandboxes. proto/nodeagent/v1 describes each field."""

from datetime import datetime
from typing import Self

from msgspec import Struct, field
from msgspec.structs import force_setattr

from nodeagent.model.enums import UNKNOWN_VALUE, OpenEnum

EXIT_TIMEOUT = 124
EXIT_FAILED = 125
EXIT_NOT_EXECUTABLE = 126
EXIT_NOT_FOUND = 127


class State(OpenEnum):
    """A `State` is the stage of its life that a sandbox is in."""

    STARTING = "starting"
    RUNNING = "running"
    STOPPING = "stopping"
    ENDED = "ended"
    PAUSED = "paused"
    HIBERNATED = "hibernated"
    UNKNOWN = UNKNOWN_VALUE


class Reason(OpenEnum):
    """A `Reason` says why a command or a sandbox ended."""

    EXITED = "exited"
    SIGNALED = "signaled"
    OUT_OF_MEMORY = "out_of_memory"
    DISK_FULL = "disk_full"
    TIMEOUT = "timeout"
    IDLE = "idle"
    STOPPED = "stopped"
    HALTED = "halted"
    FAILED_TO_START = "failed_to_start"
    NODE_LOST = "node_lost"
    HIBERNATED = "hibernated"
    UNKNOWN = UNKNOWN_VALUE


class Decision(OpenEnum):
    """A `Decision` says whether the proxy allowed a destination."""

    ALLOW = "allow"
    DENY = "deny"
    UNKNOWN = UNKNOWN_VALUE


class Cause(OpenEnum):
    """A `Cause` says what kind of rule or check denied a destination."""

    NO_RULE = "no_rule"
    DENY_RULE = "deny_rule"
    OUTER_LAYER = "outer_layer"
    ADDRESS = "address"
    PROTOCOL = "protocol"
    WEBSOCKET = "websocket"
    BAD_REQUEST = "bad_request"
    BUDGET = "budget"
    UNKNOWN = UNKNOWN_VALUE


class Stream(OpenEnum):
    """A `Stream` names one of a command's two outputs."""

    STDOUT = "stdout"
    STDERR = "stderr"
    UNKNOWN = UNKNOWN_VALUE


class Verdict(Struct, frozen=True):
    """A `Verdict` is the proxy's decision about one destination, with its reason."""

    verdict: Decision
    host: str
    port: int
    reason: str
    address: str = ""
    count: int = 1
    cause: Cause | None = None
    method: str = ""
    path: str = ""
    credentials: tuple[str, ...] = ()
    address_unchecked: bool = False

    @classmethod
    def denial(cls, host: str, port: int, reason: str, cause: Cause = Cause.BAD_REQUEST) -> Self:
        return cls(Decision.DENY, host, port, reason, cause=cause)

    @property
    def allowed(self) -> bool:
        """Whether the destination was allowed. It is False for an unknown decision."""
        return self.verdict is Decision.ALLOW


class Outcome(Struct, frozen=True):
    """An `Outcome` tells how a command or a sandbox ended."""

    reason: Reason
    exit_code: int
    message: str = ""


class Output(Struct, frozen=True):
    """An `Output` is a piece of what a command wrote."""

    stream: Stream
    data: bytes
    offset: int


class TerminalSize(Struct, frozen=True):
    """A `TerminalSize` gives a terminal's size in characters, which is 24 by 80 by default."""

    rows: int = 24
    columns: int = 80


class Isolation(Struct, frozen=True):
    """An `Isolation` describes the boundary that a sandbox really has."""

    backend: str
    tier: str
    profile: str
    rootless: bool
    host_uid: int | None = None
    not_enforced: tuple[str, ...] = ()
    network_stack: str = "host"
    image: str = ""
    own_kernel: bool = False
    root_inside: bool = False

    def __post_init__(self) -> None:
        if self.backend == "gvisor":  # A node of the first release does not send the field.
            force_setattr(self, "own_kernel", True)


class Caps(Struct, frozen=True):
    """`Caps` are a sandbox's limits, with the defaults filled in."""

    memory_bytes: int
    pids: int
    cpus: float
    disk_bytes: int
    timeout_seconds: float | None = None
    idle_timeout_seconds: float | None = None
    awake_timeout_seconds: float | None = None


class Usage(Struct, frozen=True):
    """A `Usage` tells what a sandbox uses, or what it had used when it ended."""

    wall_seconds: float = 0.0
    cpu_seconds: float = 0.0
    memory_bytes: int = 0
    memory_peak_bytes: int = 0
    tasks: int = 0
    oom_kills: int = 0
    disk_bytes: int = 0
    egress_sent_bytes: int = 0
    egress_received_bytes: int = 0
    egress_allowed: int = 0
    egress_denied: int = 0
    credentials_injected: int = 0
    volume_bytes: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    reasoning_tokens: int = 0


class SandboxInfo(Struct, frozen=True, kw_only=True):
    """A `SandboxInfo` describes a live or ended sandbox at one moment."""

    id: str
    agent: str = ""
    session: str = ""
    state: State
    command: tuple[str, ...]
    created: datetime
    ended: datetime | None = None
    outcome: Outcome | None = None
    isolation: Isolation
    limits: Caps
    usage: Usage | None = None
    egress: list[Verdict] = field(default_factory=list)
    warnings: tuple[str, ...] = ()
    team: str = ""
    labels: dict[str, str] = {}
    deadline: datetime | None = None
    snapshot: str = ""
    hibernate: bool = False
    budget_tokens: int | None = None
    used_tokens: int = 0
    awake_deadline: datetime | None = None
    awake_timeout_hibernates: bool = False
    explicit_wake: bool = False


class ProcessInfo(Struct, frozen=True, kw_only=True):
    """A `ProcessInfo` describes a background process of a sandbox at one moment."""

    id: str
    command: tuple[str, ...]
    started: datetime
    ended: datetime | None = None
    outcome: Outcome | None = None
    terminal: bool = False
    output_bytes: int = 0


class ExecStarted(Struct, frozen=True):
    """An `ExecStarted` is the first event of a command that runs in a live sandbox."""

    exec_id: str


class Event(Struct, frozen=True):
    """An `Event` tells a watcher that a sandbox is in a new state or has a new verdict."""

    id: str
    sandbox: SandboxInfo | None = None
    verdict: Verdict | None = None


class Capacity(Struct, frozen=True):
    """A `Capacity` tells how full a node is."""

    sandboxes: int
    max_sandboxes: int
    admitted_memory_bytes: int
    max_admitted_memory_bytes: int
    ready_sandboxes: int = 0
    waiting: int = 0


class TeamUse(Struct, frozen=True):
    """A `TeamUse` tells how much of its quota a team has taken on one node."""

    name: str
    sandboxes: int
    memory_bytes: int
    disk_bytes: int
    waiting: int = 0
    max_sandboxes: int | None = None
    max_memory_bytes: int | None = None
    max_disk_bytes: int | None = None


class Halt(Struct, frozen=True):
    """A `Halt` is an emergency stop that is in force."""

    reason: str
    actor: str
    time: datetime


class NodeInfo(Struct, frozen=True):
    """A `NodeInfo` tells what a node can do and how full it is."""

    version: str
    kernel: str
    rootless: bool
    backends: dict[str, str]
    profiles: tuple[str, ...]
    cgroup_version: int
    not_enforced: dict[str, str]
    capacity: Capacity
    config: str = ""
    name: str = ""
    halt: Halt | None = None
    draining: bool = False
    shared_volume: bool = False
    tiers: dict[str, str] = {}
    unavailable_tiers: dict[str, str] = {}
    cordoned: bool = False
    teams: tuple[TeamUse, ...] = ()
    warnings: tuple[str, ...] = ()
