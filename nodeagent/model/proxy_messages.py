"""What the supervisor and the proxy say to each other."""

from msgspec import Struct

from nodeagent.model.launcher_messages import Message
from nodeagent.model.plan import EgressLayer
from nodeagent.model.status import Verdict

MAX_VERDICTS = 1000
"""How many distinct allows, and how many distinct denials, are kept for a sandbox."""


class NetworkFacts(Struct, frozen=True):
    """The node's part in judging an address."""

    private: tuple[str, ...] = ()
    pinned: dict[str, tuple[str, ...]] = {}
    listeners: tuple[tuple[str, int], ...] = ()
    """The supervisor's own."""


class Admit(Message, frozen=True):
    """Serves a sandbox. Descriptors: its listeners."""

    sandbox: str
    layers: tuple[EgressLayer, ...]
    network: NetworkFacts


class Report(Message, frozen=True):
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
    sent_bytes: int = 0
    received_bytes: int = 0


Request = Admit | Report
