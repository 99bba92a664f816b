"""The plan: all that a launch sets up. proto/nodeagent/v1/plan.proto describes each field."""

from msgspec import Struct

from nodeagent.model.enums import UNKNOWN_VALUE, OpenEnum
from nodeagent.model.spec import Budget, Harness, Rule
from nodeagent.model.status import Caps, Isolation

# What every sandbox looks like from inside.
USER = "agent"
UID = 1000
HOSTNAME = "sandbox"
HOME = "/home/agent"
WORKSPACE = "/workspace"
RUN = "/run"
PROXY_DIR = f"{RUN}/nodeagent"
PROXY_SOCKET = f"{PROXY_DIR}/proxy.sock"
CA_BUNDLE = "/etc/ssl/certs/ca-certificates.crt"
JAVA_TRUST_STORE = "/etc/ssl/certs/java/cacerts"


class MountKind(OpenEnum):
    """A `MountKind` says where the content of a mount comes from."""

    SYSTEM = "system"
    LINK = "link"
    PROC = "proc"
    DEV = "dev"
    TEMPORARY = "temporary"
    PROXY = "proxy"
    HOST = "host"
    VOLUME = "volume"
    IMAGE = "image"
    UNKNOWN = UNKNOWN_VALUE


class PlannedMount(Struct, frozen=True):
    """A `PlannedMount` is one entry of a sandbox's filesystem."""

    kind: MountKind
    at: str
    source: str = ""
    writable: bool = False
    is_file: bool = False


HIDE, PROTECT, KEEP = "hide", "protect", "keep"
"""These are the kinds of guard. `KEEP` only keeps git from pruning a record of the host's."""


class PlannedGuard(Struct, frozen=True):
    """A `PlannedGuard` keeps a sandbox from reading or changing the paths that match a glob."""

    kind: str
    within: str
    glob: str


class EgressLayer(Struct, frozen=True):
    """An `EgressLayer` holds the egress rules of the node, the agent or the request."""

    name: str
    rules: tuple[Rule, ...]


class PlannedCredential(Struct, frozen=True):
    """A `PlannedCredential` says where a secret may be sent. It never holds the secret."""

    env: str
    secret: str
    prefix: str
    hosts: tuple[str, ...]
    headers: tuple[str, ...]
    query: tuple[str, ...]
    allow_plaintext: bool
    mask: bool
    source: str = ""


class Plan(Struct, frozen=True):
    """A `Plan` lists all that a launch sets up."""

    command: tuple[str, ...]
    env: dict[str, str]
    isolation: Isolation
    limits: Caps
    mounts: tuple[PlannedMount, ...]
    files: dict[str, str]
    doors: tuple[str, ...]
    egress: tuple[EgressLayer, ...]
    warnings: tuple[str, ...] = ()
    credentials: tuple[PlannedCredential, ...] = ()
    inspected: tuple[str, ...] = ()
    trust_stores: tuple[str, ...] = ()
    agent: str = ""
    session: str = ""
    cwd: str = WORKSPACE
    socket_only: bool = False
    image: str = ""
    team: str = ""
    exec_cwd: str = WORKSPACE
    optional_files: dict[str, str] = {}
    labels: dict[str, str] = {}
    snapshot: str = ""
    hibernate: bool = False
    workspace: str = WORKSPACE
    guards: tuple[PlannedGuard, ...] = ()
    review: bool = False
    changes: str = ""
    budget: Budget | None = None
    harnesses: dict[str, Harness] = {}
    user_name: str = ""
    awake_timeout_hibernates: bool = False
    explicit_wake: bool = False


def home_of(user_name: str | None) -> str:
    return f"/home/{user_name}" if user_name else HOME
