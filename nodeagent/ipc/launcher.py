"""What the supervisor and the launcher say to each other.

Each request that starts a process carries a report socket as its first descriptor. The new
process answers there itself, and the socket closes when it has executed its program.

This imports nothing of the model, since a fork costs more with each page of the launcher.
"""

import enum

from msgspec import Struct

from nodeagent.ipc.guards import Guards

SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

STAGE = "/tmp"
"""Where a sandbox's mount sources are laid out, in a mount namespace of their own."""
STAGED_PROXY = f"{STAGE}/proxy"
STAGED_SCRATCH = f"{STAGE}/scratch"
STAGED_ROOT = f"{STAGE}/root"
STAGED_RUNSC = f"{STAGE}/runsc"
RUNSC_HELPERS = "gvisor-bin"
STAGED_BUNDLE = f"{STAGE}/bundle"
"""runsc's own directory, with its config.json and its state."""

HELD_UPPER, HELD_WORK = "upper", "work"
"""These are the overlay's directories in a source's `held_in`."""
UPPER_ROOT = "upper"
"""What is written over an image has this name, in its writable layer or the scratch filesystem."""
OWN_ENTRIES = "own-entries"
"""This file of the scratch filesystem lists, in JSON, the mount points and the generated files that
the launcher has put in an image's root, and then the directories that it has made there."""

MAX_TERMINALS = 256
"""For each sandbox that has the node's kernel."""

INIT_PROGRAM_FD = 3
"""Where a backend's program finds init's executable."""
RUNSC_LISTENER_FD = 3
"""Where `runsc port-forward` finds the path of the socket that it is to connect to."""
INNER_NETWORK_FD = 200
"""The netlink message that makes a veth names a namespace by this descriptor."""


def staged_source(index: int) -> str:
    return f"{STAGE}/source{index}"


def upper_layer(name: str) -> str:
    """Names where the scratch filesystem has what is written over one of `Build.overlays`."""
    return f"{name}.upper"


def mount_point(index: int) -> str:
    """Stands for one of `Root.mount_points` in a backend's arguments or configuration.

    Only the launcher can tell where an image's links lead, so it puts in the path.
    """
    return f"<mount point {index}>"


class Step(enum.Enum):
    """These are the launcher's steps that can fail. A value follows "cannot" in an error."""

    START = "start a process"
    CREATE_NAMESPACES = "create namespaces"
    ENTER_SANDBOX = "enter the sandbox"
    JOIN_CGROUP = "join the cgroup through"
    OPEN = "open"
    WRITE = "write"
    HIDE = "hide"
    MOUNT_PROC = "mount /proc"
    MAP_OWNER = "map the owner of"
    STAGE_MOUNTS = "stage the mounts at"
    MOUNT_SCRATCH = "mount the temporary filesystem"
    LAY_OUT_DEV = "lay out /dev"
    LAY_OUT_SYS = "lay out /sys with"
    MOUNT_SYSTEM = "mount the node's"
    LAY_OUT_ROOT = "lay out the root filesystem"
    MOUNT_OVERLAY = "mount an overlay of"
    HOLD_WRITES = "hold the writes to"
    GUARD = "guard"
    MOUNT_WITHIN = "make the mount point"
    WATCH_GUARDS = "watch the guarded paths"
    RAISE_LOOPBACK = "bring up loopback"
    ADD_ADDRESSES = "give the network its addresses"
    MAKE_VETH = "make a veth"
    LOAD_FIREWALL = "load the nftables rules"
    LISTEN_FOR_PROXY = "listen for the proxy"
    LISTEN = "listen at"
    MAKE_SOCKET = "make a socket"
    PREPARE_RUNSC = "prepare for runsc"
    LOAD_FILTER = "load the seccomp filter"
    BECOME_UID = "become uid"
    DROP_PRIVILEGES = "give up privileges"
    EXECUTE = "execute"


class Message(Struct, frozen=True, tag=True, array_like=True):
    """This is the base of every message between the supervisor and its Python processes."""


class Source(Struct, frozen=True):
    """A source is a path of the node, with no link in it, that is staged for a backend."""

    path: str
    writable: bool
    on_volume: bool = False
    held_in: str = ""
    """With this, writes go to an overlay's upper layer in that directory, and not to the path."""


class Layers(Struct, frozen=True):
    """These are the unpacked layers of an image or a snapshot, all beneath one directory."""

    directory: str
    paths: tuple[str, ...]
    """Relative to that directory, and the lowest first."""


class MountPoint(Struct, frozen=True):
    """This is a place in a root filesystem on which something is mounted."""

    path: str
    is_file: bool = False
    source: Source | None = None
    """What the launcher mounts there. Without one, that is left to the backend."""


class SystemMount(Struct, frozen=True, array_like=True):
    """This is a part of the node's system, which a root with no image shows read-only."""

    path: str
    source: str
    is_file: bool


class Root(Struct, frozen=True):
    """The launcher lays out this root filesystem, from an image or from nothing."""

    image: Layers | None
    mount_points: tuple[MountPoint, ...]
    """Each comes after any that it lies in."""
    system: tuple[SystemMount, ...]
    links: dict[str, str]
    files: dict[str, str]
    """The text of each generated file."""
    copies: tuple[str, ...]
    """The paths of the generated files whose contents come as descriptors."""
    optional_files: dict[str, str] = {}
    """Each is made only if the image has its directory."""
    directories: dict[str, int] = {}
    """These are made, with their modes, if the image lacks them."""
    writable_layer: str | None = None
    """An empty directory for what is written over the image. Without one, that is in memory."""


class RunscConfig(Struct, frozen=True):
    """This sets runsc up as root of a user namespace, where it has no privilege on the host."""

    uids: dict[int, int]
    """The host's id for each uid and gid in that namespace."""
    config: bytes
    """The OCI runtime configuration."""
    filter: bytes
    """A seccomp filter for runsc itself."""
    has_own_stack: bool
    helpers: str | None = None
    """The directory of programs that newer releases of runsc look for beside their own."""


class Build(Message, frozen=True):
    """This prepares a sandbox's mounts and network, and then executes a backend's program.

    Descriptors: report, init's three streams, init's executable, the root's `copies`, and
    with `guards` a socket for each `GuardReport`.
    It reports `Ready` with the scratch filesystem, a file of any writable layer on disk, the
    overlay of any image, each of `overlays`, the proxy's listeners, and a file of any overlay
    that holds writes.
    """

    token: int
    uid: int | None
    """The sandbox's uid and gid on the host, or None on a rootless node."""
    cgroup_files: tuple[str, ...]
    argv: tuple[str, ...]
    contents: tuple[bytes, ...]
    """The program gets these as the descriptors after INIT_PROGRAM_FD."""
    sources: tuple[Source, ...]
    scratch_bytes: int
    scratch_dirs: dict[str, int]
    """The mode of each directory in the scratch filesystem, by name."""
    proxy_socket: str
    socket_only: bool
    root: Root
    deadline: float | None = None
    """When its lease runs out and it is killed, by CLOCK_BOOTTIME."""
    runsc: RunscConfig | None = None
    sys: dict[str, str] = {}
    """The node's paths that make up the sandbox's /sys, by their place beneath it."""
    overlays: dict[str, Layers] = {}
    """The layers that some of `scratch_dirs` start from."""
    guards: Guards | None = None


class GuardAgain(Message, frozen=True):
    """This mounts covers anew on a live sandbox's stage, from where they propagate into it.

    Descriptors: report, the socket for each `GuardReport`, the stage's namespace, its inotify.
    """

    token: int
    uid: int | None
    guards: Guards


class Extend(Message, frozen=True):
    """This moves the deadline of a `Build`, unless that has passed.

    Its descriptor, which is needed only once, is the pidfd of the PID 1 that is then to be killed.
    """

    token: int
    deadline: float


class RunVolumeTool(Message, frozen=True):
    """This runs a program in a directory of the volume. Descriptors: report, input, output."""

    token: int
    argv: tuple[str, ...]
    directory: str
    uid: int | None
    capabilities: tuple[int, ...]
    lower: tuple[str, ...] = ()
    """With these, the program's directory is an overlay of them, with itself as the upper layer.

    The lowest comes first. They and `work`, the overlay's work directory, are relative to it.
    """
    work: str = ""
    views: tuple[Layers, ...] = ()
    """The program gets a directory that shows each of these, after its three streams."""


class ServeFiles(Message, frozen=True):
    """This has init's program make file calls in one directory of the volume, as its owner.

    Descriptors: report, the pipe of calls, the pipe of answers, init's executable.
    """

    token: int
    source: Source
    at: str
    uid: int | None


class ForwardPort(Message, frozen=True):
    """This runs `runsc port-forward` beside a sandbox. Descriptors: report, its runsc's pidfd.

    It reports `Ready` with a listening Unix socket, to which runsc then connects.
    """

    token: int
    argv: tuple[str, ...]


class MakeSocket(Message, frozen=True):
    """This is answered by `Ready`, with a TCP socket in a sandbox's network namespace.

    Descriptors: report, the pidfd of the sandbox's PID 1.
    """

    token: int
    family: int


class StartService(Message, frozen=True):
    """This runs a proxy, a puller or a token client. Descriptors: report, its channel."""

    token: int
    argv: tuple[str, ...]
    hidden: tuple[str, ...]
    cgroup_files: tuple[str, ...] = ()


class RunSecretCommand(Message, frozen=True):
    """This runs the command of a secret. Descriptors: report, a pipe for its standard output."""

    token: int
    program: str
    argv: tuple[str, ...]
    env: dict[str, str]
    ids: tuple[int, int, tuple[int, ...]] | None
    """The uid, the gid and the groups that it gets, or None on a rootless node."""
    hidden: tuple[str, ...]


class Signal(Message, frozen=True):
    """This signals the process group of a process that has not yet been reaped."""

    token: int
    number: int


class Ready(Message, frozen=True):
    """This says that the launcher has started, or hands over a new process's descriptors."""


class Failed(Message, frozen=True):
    """This says at which step a new process gave up, and what it was working on."""

    step: Step
    errno: int
    detail: str


class Exited(Message, frozen=True):
    """This says that a process has ended, and what it and its reaped descendants used."""

    token: int
    status: int
    """As wait(2) gives it."""
    cpu_seconds: float = 0.0
    peak_bytes: int = 0


_ForSandbox = Build | GuardAgain | ForwardPort | MakeSocket
Start = _ForSandbox | StartService | RunVolumeTool | ServeFiles | RunSecretCommand
Request = Start | Signal | Extend
Report = Ready | Failed
