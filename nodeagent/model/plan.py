"""The plan: all that a launch sets up. proto/nodeagent/v1/plan.proto describes each field."""

import enum

from msgspec import Struct

from nodeagent.model.spec import Rule
from nodeagent.model.status import Caps, Isolation

# What every sandbox looks like from inside.
USER = "agent"
UID = 1000
HOSTNAME = "sandbox"
HOME = "/home/agent"
WORKSPACE = "/workspace"
PROXY_DIR = "/run/nodeagent"
PROXY_SOCKET = f"{PROXY_DIR}/proxy.sock"
CA_BUNDLE = "/etc/ssl/certs/ca-certificates.crt"
JAVA_TRUST_STORE = "/etc/ssl/certs/java/cacerts"
TOOLS_DIR = "/run/nodeagent-tools"
"""A few programs of the node's, for a root filesystem that may have none."""


class MountKind(enum.StrEnum):
    SYSTEM = "system"
    LINK = "link"
    PROC = "proc"
    DEV = "dev"
    TEMPORARY = "temporary"
    PROXY = "proxy"
    HOST = "host"
    VOLUME = "volume"
    IMAGE = "image"


class PlannedMount(Struct, frozen=True):
    kind: MountKind
    at: str
    source: str = ""
    writable: bool = False
    is_file: bool = False


class EgressLayer(Struct, frozen=True):
    name: str
    rules: tuple[Rule, ...]


class PlannedCredential(Struct, frozen=True):
    env: str
    secret: str
    prefix: str
    hosts: tuple[str, ...]
    headers: tuple[str, ...]
    query: tuple[str, ...]
    allow_plaintext: bool
    mask: bool


class Plan(Struct, frozen=True):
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
