"""What the supervisor and the proxy say to each other."""

from msgspec import Struct

from nodeagent.ipc.launcher import Message
from nodeagent.model.plan import EgressLayer, PlannedCredential
from nodeagent.model.status import Verdict
from nodeagent.model.upstream import Upstream

MAX_VERDICTS = 1000
"""How many distinct allows, and how many distinct denials, are kept for a sandbox."""


class NetworkFacts(Struct, frozen=True):
    """The node's part in judging an address."""

    private: tuple[str, ...] = ()
    pinned: dict[str, tuple[str, ...]] = {}
    listeners: tuple[tuple[str, int], ...] = ()
    """The supervisor's own."""
    has_upstream: bool = False
    direct: tuple[str, ...] = ()
    upstream_resolves: bool = False
    node_addresses: tuple[str, ...] = ()
    """Those of the machine around a pod, which no interface here has."""


class Deadlines(Struct, frozen=True, kw_only=True):
    """These are all the times for which the proxy waits, in seconds.

    The first three are long because a client may load its trusted roots at those points, which is
    slow when many clients share one CPU cap.
    """

    first_byte: float = 60
    """A client whose destination is known has this long to send something."""
    client_handshake: float = 60
    """A client whose TLS the proxy terminates has this long to finish the handshake."""
    first_request: float = 60
    """A client has this long to begin its first HTTP request, or to send the HTTP/2 preface."""
    stall: float = 10
    """A client has this long to finish a ClientHello, an HTTP/1 head or a DNS query over TCP."""
    idle: float = 120
    """An HTTP connection with no request under way is closed after this long."""
    sniff: float = 0.5
    """Where the proxy can go on without knowing the protocol, it waits this long to learn it."""
    linger: float = 1
    """After the proxy's last reply, a client has this long to read it and close."""
    lookup: float = 15
    """The node's resolver has this long to answer."""
    connect: float = 20
    """An origin or the upstream proxy has this long to accept a connection."""
    next_address: float = 3
    """This replaces `connect` while the host has another address to try."""
    origin_handshake: float = 20
    """An origin has this long to finish its TLS handshake."""
    hold_back: float = 0.5
    """WebSocket bytes that could begin a secret are held back this long, for the rest to come."""
    cached_secret: float = 0.1
    """A secret is cached this long, in case it changes in a way that no file stamp shows."""


class Configure(Message, frozen=True):
    """The first message."""

    network: NetworkFacts
    upstream: Upstream | None
    roots: bytes
    """The certificates that origins are verified against, in DER."""
    deadlines: Deadlines = Deadlines()


class Authority(Struct, frozen=True):
    """A sandbox's own CA."""

    private_key: bytes
    """The scalar, on P-256."""
    certificate: bytes


class AddSandbox(Message, frozen=True):
    """Serves a sandbox. Descriptors: its listeners."""

    sandbox: str
    layers: tuple[EgressLayer, ...]
    authority: Authority
    credentials: dict[str, PlannedCredential]
    """By placeholder."""


class ReplaceRules(Message, frozen=True):
    """Changes a sandbox's rules, and closes the connections that they do not allow."""

    sandbox: str
    layers: tuple[EgressLayer, ...]
    credentials: dict[str, PlannedCredential]


class CloseAll(Message, frozen=True):
    """Closes every connection of every sandbox, and accepts no more. A `Traffic` answers it."""

    serial: int


class SecretRequest(Message, frozen=True):
    sandbox: str
    serial: int
    name: str


class SecretValue(Message, frozen=True):
    """Descriptors: the witnesses of its file."""

    serial: int
    value: bytes | None
    stamps: tuple[int, ...] | None = None
    """Theirs, from before it was read. With none, it is good for one request."""


class TrafficRequest(Message, frozen=True):
    """Asks for a `Traffic` now, which has the same serial number."""

    sandbox: str
    serial: int
    dismiss: bool
    """Also close the sandbox's listeners and connections."""


class Traffic(Message, frozen=True):
    """What a sandbox did since the last one."""

    sandbox: str
    serial: int = 0
    verdicts: tuple[Verdict, ...] = ()
    allowed: int = 0
    denied: int = 0
    injected: int = 0
    sent_bytes: int = 0
    received_bytes: int = 0


ToProxy = Configure | AddSandbox | ReplaceRules | CloseAll | TrafficRequest | SecretValue
FromProxy = Traffic | SecretRequest
