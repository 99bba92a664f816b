"""What a node reports. proto/nodeagent/v1 describes each field."""

import enum
from datetime import datetime
from typing import Self

from msgspec import Struct, field

EXIT_TIMEOUT = 124
EXIT_FAILED = 125
EXIT_NOT_EXECUTABLE = 126
EXIT_NOT_FOUND = 127


class State(enum.StrEnum):
    STARTING = "starting"
    RUNNING = "running"
    STOPPING = "stopping"
    ENDED = "ended"
    PAUSED = "paused"


class Reason(enum.StrEnum):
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


class Decision(enum.StrEnum):
    ALLOW = "allow"
    DENY = "deny"


class Cause(enum.StrEnum):
    NO_RULE = "no_rule"
    DENY_RULE = "deny_rule"
    OUTER_LAYER = "outer_layer"
    ADDRESS = "address"
    PROTOCOL = "protocol"
    WEBSOCKET = "websocket"
    BAD_REQUEST = "bad_request"


class Stream(enum.StrEnum):
    STDOUT = "stdout"
    STDERR = "stderr"


class Verdict(Struct, frozen=True):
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

    @classmethod
    def denial(cls, host: str, port: int, reason: str, cause: Cause = Cause.BAD_REQUEST) -> Self:
        return cls(Decision.DENY, host, port, reason, cause=cause)

    @property
    def allowed(self) -> bool:
        return self.verdict is Decision.ALLOW


class Outcome(Struct, frozen=True):
    reason: Reason
    exit_code: int
    message: str = ""


class Output(Struct, frozen=True):
    stream: Stream
    data: bytes
    offset: int


class TerminalSize(Struct, frozen=True):
    rows: int = 24
    columns: int = 80


class Isolation(Struct, frozen=True):
    backend: str
    tier: str
    profile: str
    rootless: bool
    host_uid: int | None = None
    not_enforced: tuple[str, ...] = ()
    network_stack: str = "host"
    image: str = ""


class Caps(Struct, frozen=True):
    memory_bytes: int
    pids: int
    cpus: float
    disk_bytes: int
    timeout_seconds: float | None = None
    idle_timeout_seconds: float | None = None


class Usage(Struct, frozen=True):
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


class SandboxInfo(Struct, frozen=True, kw_only=True):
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


class ExecStarted(Struct, frozen=True):
    exec_id: str


class Event(Struct, frozen=True):
    """What a watcher sees: a sandbox in a new state, or a verdict."""

    id: str
    sandbox: SandboxInfo | None = None
    verdict: Verdict | None = None


class Capacity(Struct, frozen=True):
    sandboxes: int
    max_sandboxes: int
    admitted_memory_bytes: int
    max_admitted_memory_bytes: int
    ready_sandboxes: int = 0


class Halt(Struct, frozen=True):
    reason: str
    actor: str
    time: datetime


class NodeInfo(Struct, frozen=True):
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
