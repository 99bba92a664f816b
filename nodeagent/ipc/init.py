"""What the supervisor and a sandbox's init say to each other. `init/init.h` is the C side.

Init runs beside the workload, so nothing that it says is trusted. Every reply has a fixed, bounded
shape, which this module checks without any I/O. Requests go in over a socket that carries
descriptors. Replies come out over pipes, through which no descriptor can be sent.
"""

import enum
import errno
import signal
import struct
from collections.abc import Mapping, Sequence
from typing import NamedTuple


class ProtocolError(Exception):
    """Init has said something that the real one never would."""


class RequestKind(enum.IntEnum):
    """A request's kind says what the supervisor asks of init.

    A request that starts a child carries a report pipe first. The child closes that once it has
    started, or else writes a `Failure` to it. Either way an EXITED event follows in the end.
    """

    PING = 1
    RUN = 2
    """Descriptors: report, input, output, the program, errors. `number` counts its arguments."""
    RUN_ON_TERMINAL = 3
    """As RUN, without errors. The output is closed after the command's last bytes."""
    SERVE_FILES = 4
    """Descriptors: report, the pipe of `FileOperation` calls, the pipe of answers."""
    SIGNAL = 5
    """Sends signal `number` to the child's process group."""
    RESIZE = 6
    TERMINATE = 7
    """Sends SIGTERM to every process. ALL_ENDED follows once none is left."""
    DISCARD = 8
    """Descriptor: a pipe, which init reads to its end. It has no answer."""


class EventKind(enum.IntEnum):
    """An event's kind says what init tells the supervisor. Each event answers one request."""

    PONG = 1
    """Its status is 0 if init is the only process, and otherwise 1."""
    EXITED = 2
    ALL_ENDED = 3


class Step(enum.IntEnum):
    """These are the steps of starting a child that can fail."""

    FORK = 1
    OPEN_TERMINAL = 2
    CHANGE_DIRECTORY = 3
    EXECUTE = 4


class FileOperation(enum.IntEnum):
    """Each file operation is one system call, and is answered with its result or its errno."""

    OPEN = 1
    CLOSE = 2
    READ = 3
    WRITE = 4
    LIST = 5
    STAT = 6
    """Its result is 1 if the file has other names, and otherwise 0."""
    SET_MODE = 7
    SET_TIME = 8
    """`number` has the seconds and `flags` the nanoseconds. A path, if given, is not followed."""
    MAKE_DIRECTORY = 9
    MAKE_FIFO = 10
    READ_LINK = 11
    SYMLINK = 12
    LINK = 13
    RENAME = 14
    UNLINK = 15
    UNLINK_AT_EXIT = 16
    """Names the one path that the child removes when the pipe of calls is closed."""
    IDENTIFY = 17
    """As STAT, but it answers with the numbers of the device and the inode."""


class Event(NamedTuple):
    """An event carries the id that the supervisor gave the child, and its wait(2) status."""

    kind: EventKind
    id: int
    status: int


class Failure(NamedTuple):
    """A failure says why a child did not start."""

    step: Step
    errno: int


class FileStatus(NamedTuple):
    """These are the parts of stat(2) that a copy needs. `modified` is in Unix nanoseconds."""

    mode: int
    size: int
    modified: int
    has_other_names: bool


REQUEST = struct.Struct("=IIiHHi")
"""Its kind, the child's id, a number, a terminal's rows and columns, and a new child's OOM score,
in thousandths of the way from init's own score to the highest."""
EVENT = struct.Struct("=IIi")
FAILURE = struct.Struct("=ii")
FILE_CALL = struct.Struct("=HHIiiq")
"""The operation; whether to skip it if the call before it failed; the length of the data that
follows; a descriptor; flags; and a number."""
FILE_ANSWER = struct.Struct("=iI")
"""The result or the negated errno, and the length of the data that follows."""
FILE_STATUS = struct.Struct("=qqq")
FILE_IDENTITY = struct.Struct("=QQ")

MAX_FILE_DATA = 64 * 1024
MAX_PATH = 4096

_MAX_LISTING = 8192
_DUMPED_CORE = 0x80
_WAIT_STATUSES = frozenset(
    [code << 8 for code in range(256)]
    + [number | core for number in range(1, signal.SIGRTMAX + 1) for core in (0, _DUMPED_CORE)]
)


def encode_program(cwd: str, argv: Sequence[str], env: Mapping[str, str]) -> bytes:
    """Returns the content of a RUN request's program file. No string may hold a zero byte."""
    strings = [cwd, *argv, *map("=".join, env.items()), ""]
    encoded = "\0".join(strings).encode()
    if encoded.count(0) != len(strings) - 1:
        raise ValueError("a command's string holds a zero byte")
    return encoded


def decode_event(record: bytes) -> Event:
    try:
        kind, child_id, status = EVENT.unpack(record)
        event = Event(EventKind(kind), child_id, status)
    except (struct.error, ValueError):
        raise ProtocolError("sent an event of no known kind") from None
    if status not in _WAIT_STATUSES:
        raise ProtocolError("sent an impossible exit status")
    return event


def decode_failure(record: bytes) -> Failure:
    try:
        step, number = FAILURE.unpack(record)
        return Failure(Step(step), _checked_errno(number))
    except (struct.error, ValueError):
        raise ProtocolError("sent a malformed report") from None


def decode_file_answer(head: bytes) -> tuple[int, int]:
    """Returns the result, or the negated errno, and how many bytes of data follow."""
    result, length = FILE_ANSWER.unpack(head)
    if length > MAX_FILE_DATA or (result < 0 and length):
        raise ProtocolError("sent too long an answer")
    return (-_checked_errno(-result) if result < 0 else result), length


def decode_file_status(result: int, data: bytes) -> FileStatus:
    if len(data) == FILE_STATUS.size:
        mode, size, modified = FILE_STATUS.unpack(data)
        if 0 <= mode <= 0xFFFF and size >= 0:
            return FileStatus(mode, size, modified, has_other_names=result > 0)
    raise ProtocolError("sent an impossible file status")


def decode_file_identity(data: bytes) -> tuple[int, ...]:
    if len(data) != FILE_IDENTITY.size:
        raise ProtocolError("sent an impossible file status")
    return FILE_IDENTITY.unpack(data)


def decode_names(data: bytes) -> list[bytes]:
    """Returns a part of a directory's names, without "." and ".."."""
    *names, rest = data.split(b"\0")
    if rest or len(data) > _MAX_LISTING or b"/" in data or not all(names):
        raise ProtocolError("sent an impossible file name")
    return [name for name in names if name not in (b".", b"..")]


def decode_link(data: bytes) -> bytes:
    if not 0 < len(data) <= MAX_PATH or 0 in data:
        raise ProtocolError("sent an impossible link")
    return data


def _checked_errno(number: int) -> int:
    return number if number in errno.errorcode else errno.EIO
