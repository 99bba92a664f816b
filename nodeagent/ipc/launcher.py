"""What the supervisor and the launcher say to each other.

Each request that starts a process carries a report socket as its first descriptor. The new
process answers there itself, and the socket closes when it has executed its program.

This imports no other part of the model, since a fork costs more with each page of the launcher.
"""

from msgspec import Struct

SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

STAGE = "/tmp"
"""Where a sandbox's mount sources are laid out, in a mount namespace of their own."""
STAGED_PROXY = f"{STAGE}/proxy"
STAGED_SCRATCH = f"{STAGE}/scratch"
STAGED_ROOT = f"{STAGE}/root"
STAGED_RUNSC = f"{STAGE}/runsc"
STAGED_BUNDLE = f"{STAGE}/bundle"
"""runsc's own: its config.json and its state."""

INNER_NETWORK_FD = 200
"""The netlink message that makes a veth names a namespace by this descriptor."""


def staged_source(index: int) -> str:
    return f"{STAGE}/source{index}"


class Message(Struct, frozen=True, tag=True, array_like=True):
    pass


class Source(Struct, frozen=True):
    """A path of the node, with no link in it, to be staged for bubblewrap."""

    path: str
    writable: bool
    on_volume: bool = False


class Confinement(Struct, frozen=True):
    """What every process of a sandbox gets."""

    uid: int | None
    """Its uid and gid on the host; None when rootless."""
    cgroup_files: tuple[str, ...]
    filters: tuple[bytes, ...]


class Root(Struct, frozen=True):
    """A root filesystem to lay out, for an image or for gVisor."""

    image: str | None
    directories: tuple[str, ...]
    empty_files: tuple[str, ...]
    """These two are the mount points."""
    links: dict[str, str]
    files: tuple[str, ...]
    """One for each of the last of `Build`'s descriptors."""


class RunscConfig(Struct, frozen=True):
    """runsc runs as root of a user namespace, and so with no privilege on the host."""

    uids: dict[int, int]
    """For each uid and gid in that namespace, the host's."""
    config: bytes
    has_own_stack: bool


class Build(Message, frozen=True):
    """Runs a backend. Descriptors: report, the holder's input and output, more `contents`.

    Reports `Ready` with the scratch filesystem and the proxy's listeners.
    """

    token: int
    confinement: Confinement
    argv: tuple[str, ...]
    contents: tuple[bytes, ...]
    """Passed to bubblewrap as descriptors 3 and up."""
    sources: tuple[Source, ...]
    scratch_bytes: int
    scratch_dirs: dict[str, int]
    """Names and modes."""
    proxy_socket: str
    socket_only: bool
    deadline: float | None = None
    """When its lease runs out and it is killed, by CLOCK_BOOTTIME."""
    root: Root | None = None
    runsc_config: RunscConfig | None = None


class Extend(Message, frozen=True):
    """Moves the deadline of a `Build`, unless that has passed."""

    token: int
    deadline: float


class RunVolumeTool(Message, frozen=True):
    """Runs a program in a directory of the volume. Descriptors: report, its input, its output."""

    token: int
    argv: tuple[str, ...]
    directory: str
    uid: int | None
    capabilities: tuple[int, ...]


class Enter(Message, frozen=True):
    """Has a process join a sandbox and wait for a `Program`.

    Descriptors: report, the holder's pidfd.
    """

    token: int
    confinement: Confinement


class Program(Message, frozen=True):
    """Goes to that process on its report socket, so the launcher itself never sees it.

    Descriptors: the three streams. With a terminal there are none, and it reports `Ready` with the
    terminal's master, twice.
    """

    argv: tuple[str, ...]
    env: dict[str, str]
    cwd: str
    terminal: tuple[int, int] | None


class Visit(Message, frozen=True):
    """Runs a runsc command beside a sandbox. Descriptors: report, runsc's pidfd, its 4, streams.

    Its descriptor 3 has `content`. If it `listens`, it first reports `Ready` with a Unix socket,
    to which its descriptor 5 is the path. A terminal is as for `Program`.
    """

    token: int
    confinement: Confinement
    argv: tuple[str, ...]
    content: bytes
    terminal: tuple[int, int] | None = None
    listens: bool = False


class Terminate(Message, frozen=True):
    """Sends SIGTERM to all in a sandbox, and exits once they are gone.

    Descriptors: report, the holder's pidfd.
    """

    token: int
    confinement: Confinement


class MakeSocket(Message, frozen=True):
    """Reports `Ready` with a TCP socket in a sandbox's network namespace.

    Descriptors: report, the holder's pidfd.
    """

    token: int
    family: int


class StartProxy(Message, frozen=True):
    """Runs the proxy. Descriptors: report, the proxy's channel."""

    token: int
    argv: tuple[str, ...]
    hidden: tuple[str, ...]


class Signal(Message, frozen=True):
    """Signals the process group of a process that has not yet been reaped."""

    token: int
    number: int


class Ready(Message, frozen=True):
    pass


class Failed(Message, frozen=True):
    step: str
    errno: int
    detail: str


class Exited(Message, frozen=True):
    token: int
    status: int
    """As wait(2) gives it."""
    cpu_seconds: float = 0.0
    peak_bytes: int = 0


Start = Build | Enter | Visit | Terminate | MakeSocket | StartProxy | RunVolumeTool
Request = Start | Signal | Extend
Report = Ready | Failed

# The steps that the supervisor has more to say about.
STEP_NAMESPACES = "create namespaces"
STEP_CAPTURE = "load the nftables rules"
STEP_VETH = "make a veth"
STEP_OVERLAY = "mount an overlay of"
STEP_PROC = "mount /proc"
STEP_IDMAP = "map the owner of"
STEP_UID = "become uid"
STEP_FORK = "fork"
STEP_CHDIR = "change to"
STEP_EXEC = "execute"
