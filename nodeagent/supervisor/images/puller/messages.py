"""What the supervisor and the puller say to each other."""

from nodeagent.ipc.launcher import Message
from nodeagent.ipc.proxy import Configure
from nodeagent.model.references import Reference


class Pull(Message, frozen=True):
    """This is the puller's only request.

    Descriptors: a socket for the archive, and a pipe that skopeo holds for as long as it lives.
    """

    reference: Reference
    login: dict[str, str]
    """The registry's entry in Docker's config.json. It is empty for an anonymous pull."""
    directory: str
    uid: int | None
    skopeo: str
    bubblewrap: str
    network: Configure
    max_bytes: int
    floor_bytes: int
    """This much of the directory's filesystem is to stay free."""
    stall_seconds: float
    total_seconds: float


class Downloading(Message, frozen=True):
    """This says how much has arrived so far."""

    size: int


class Downloaded(Message, frozen=True):
    """This says that an archive of that size follows, and gives the digest of its config."""

    size: int
    digest: str


class Failed(Message, frozen=True):
    """This gives the reason and the message of the error with which the pull has ended."""

    reason: str
    message: str


Report = Downloading | Downloaded | Failed
