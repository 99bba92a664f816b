"""These are the messages between the supervisor and the proxy."""

import operator

from msgspec import Raw, Struct, field
from msgspec.structs import astuple

from nodeagent.ipc.launcher import Message
from nodeagent.ipc.secrets import SecretRequest, SecretValue
from nodeagent.model.plan import EgressLayer, PlannedCredential
from nodeagent.model.status import Cause, Decision, Verdict
from nodeagent.model.upstream import Upstream

MAX_VERDICTS = 1000
"""A sandbox keeps at most this many distinct allows, and as many distinct denials."""
MAX_HOSTS, OTHER_HOSTS = 100, "(other)"
"""A sandbox's bytes are counted apart for this many hosts, and for the rest under that name."""


class Tokens(Struct, frozen=True, array_like=True):
    """This counts model tokens. The input includes the cached, and the output the reasoning."""

    input: int = 0
    output: int = 0
    cached: int = 0
    reasoning: int = 0

    @property
    def total(self) -> int:
        return self.input + self.output

    def __add__(self, other: "Tokens") -> "Tokens":
        return Tokens(*map(operator.add, astuple(self), astuple(other)))

    def beyond(self, other: "Tokens") -> "Tokens":
        """Returns by how much each count exceeds the other's."""
        return Tokens(*(max(a - b, 0) for a, b in zip(astuple(self), astuple(other), strict=True)))


class BudgetTerms(Struct, frozen=True):
    """This is a sandbox's budget, with what the proxy must know of its hosts."""

    tokens: int
    model_hosts: frozenset[str] = frozenset()
    """Each is the `HOST:PORT` of a harness's model."""
    exempt: frozenset[str] = frozenset()
    """TLS to hosts of these patterns is left unread, unless they are known to serve models."""


class HostBytes(Struct, frozen=True, array_like=True):
    """This counts the bytes that a sandbox has exchanged with one host."""

    sent: int = 0
    received: int = 0


def kind_of_verdict(verdict: Verdict) -> tuple[Decision, bool]:
    """Returns what names the verdicts that share one `MAX_VERDICTS`.

    So denials cannot hide where traffic did go, nor can other denials hide that a budget is spent.
    """
    return verdict.verdict, verdict.cause is Cause.BUDGET


class NetworkFacts(Struct, frozen=True):
    """This holds what the egress policy must know about the node to judge an address."""

    private: tuple[str, ...] = ()
    """Sandboxes may reach these private ranges."""
    pinned: dict[str, tuple[str, ...]] = {}
    """These names have fixed addresses, and are never looked up."""
    listeners: tuple[tuple[str, int], ...] = ()
    """The supervisor listens on these addresses, which no sandbox may reach."""
    has_upstream: bool = False
    direct: tuple[str, ...] = ()
    """Hosts that match these patterns are reached without the upstream proxy."""
    upstream_resolves: bool = False
    node_addresses: tuple[str, ...] = ()
    """In a pod, these are the machine's addresses, which none of the pod's interfaces has."""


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
    whole_body: float = 120
    """A client has this long to send a body that the proxy must read before it sends the head."""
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
    attempt_delay: float = 0.25
    """The next address is tried after this long, while the attempts before it go on."""
    origin_handshake: float = 20
    """An origin has this long to finish its TLS handshake."""
    drain: float = 2
    """Under a budget, a model's reply is read for this long after its client has left."""
    hold_back: float = 0.5
    """WebSocket bytes that could begin a secret are held back this long, for the rest to come."""
    cached_secret: float = 0.1
    """A secret is cached this long, in case it changes in a way that no file stamp shows."""
    new_rules: float = 5
    """If new rules are not in force after this long, the sandbox is cut off until they are."""


class Configure(Message, frozen=True):
    """The supervisor sends this first, with the ledger. It has what all sandboxes share."""

    network: NetworkFacts
    upstream: Upstream | None
    roots: bytes
    """Origins are verified against these certificates, which are in DER."""
    deadlines: Deadlines = Deadlines()
    signs: bool = False
    """Only a node that has an AWS key pays for loading the library that signs."""


class Authority(Struct, frozen=True):
    """This is one sandbox's own certificate authority."""

    private_key: bytes
    """The key is on the curve P-256, and this is its scalar."""
    certificate: bytes


class AddSandbox(Message, frozen=True):
    """This tells the proxy to serve a sandbox, whose listening sockets come with the message."""

    sandbox: str
    layers: tuple[EgressLayer, ...]
    authority: Authority
    credentials: dict[str, PlannedCredential]
    """Each key is the placeholder that the sandbox was given."""
    budget: BudgetTerms | None = None
    used_tokens: int = 0
    """It had used so many before this proxy came to serve it."""
    ledger_slot: int = 0


class ReplaceRules(Message, frozen=True):
    """This changes a sandbox's rules, and closes the connections that the new ones forbid.

    That has been done once a later `TrafficRequest` for the sandbox is answered.
    """

    sandbox: str
    layers: tuple[EgressLayer, ...]
    credentials: dict[str, PlannedCredential]
    budget: BudgetTerms | None = None


class CloseAll(Message, frozen=True):
    """This closes every sandbox's listeners and connections. A `Traffic` answers it."""

    serial: int


class ConnectRequest(Message, frozen=True):
    """The proxy sends this for a connection to one of a sandbox's own addresses."""

    sandbox: str
    serial: int
    host: str
    port: int


class ConnectResult(Message, frozen=True):
    """This answers a `ConnectRequest`. Unless it tells of a failure, the socket comes with it."""

    sandbox: str
    serial: int
    failure: str = ""


class TrafficRequest(Message, frozen=True):
    """This asks for a sandbox's `Traffic` at once. The answer has the same serial number."""

    sandbox: str
    serial: int
    dismiss: bool
    """If this is set, the proxy also closes the sandbox's listeners and connections."""


class Traffic(Message, frozen=True):
    """This reports what a sandbox has done on the network since the last report."""

    sandbox: str
    serial: int = 0
    """It is 0 in a report that the supervisor did not ask for."""
    verdicts: tuple[Verdict, ...] = ()
    allowed: int = 0
    denied: int = 0
    injected: int = 0
    sent_bytes: int = 0
    received_bytes: int = 0
    hosts: dict[str, HostBytes] = field(default_factory=dict)
    tokens: Tokens = Tokens()


class EncodedLayer(Struct, frozen=True):
    """This is an `EgressLayer` as the proxy receives it. It decodes the rules a few at a time."""

    name: str
    rules: Raw


class ReceivedAddSandbox(AddSandbox, frozen=True, tag="AddSandbox"):
    """This is an `AddSandbox` as the proxy receives it."""

    layers: tuple[EncodedLayer, ...]  # type: ignore[assignment]


class ReceivedReplaceRules(ReplaceRules, frozen=True, tag="ReplaceRules"):
    """This is a `ReplaceRules` as the proxy receives it."""

    layers: tuple[EncodedLayer, ...]  # type: ignore[assignment]


_Unchanged = Configure | CloseAll | TrafficRequest | SecretValue | ConnectResult
ToProxy = _Unchanged | AddSandbox | ReplaceRules
ReceivedByProxy = _Unchanged | ReceivedAddSandbox | ReceivedReplaceRules
FromProxy = Traffic | SecretRequest | ConnectRequest
