"""What Python 3.11 lacks of the kernel and the C library, each named as in its manual page."""

import contextlib
import ctypes
import os
import struct
from collections.abc import Iterator

# The seccomp profiles may name any of these.
CLONE_NEWNS = 0x00020000
CLONE_NEWCGROUP = 0x02000000
CLONE_NEWUTS = 0x04000000
CLONE_NEWIPC = 0x08000000
CLONE_NEWUSER = 0x10000000
CLONE_NEWPID = 0x20000000
CLONE_NEWNET = 0x40000000

MS_RDONLY = 0x1
MS_NOSUID = 0x2
MS_NODEV = 0x4
MS_NOEXEC = 0x8
MS_REMOUNT = 0x20
MS_BIND = 0x1000
MS_REC = 0x4000
MS_SLAVE = 0x80000
MS_SHARED = 0x100000

IN_ATTRIB, IN_MOVE_SELF, IN_DONT_FOLLOW = 0x4, 0x800, 0x2000000

MOUNT_ATTR_RDONLY = 0x1
MOUNT_ATTR_NOSUID = 0x2
MOUNT_ATTR_NODEV = 0x4
MOUNT_ATTR_IDMAP = 0x100000

CAP_CHOWN, CAP_DAC_OVERRIDE, CAP_DAC_READ_SEARCH, CAP_FOWNER = 0, 1, 2, 3
CAP_SYS_CHROOT, CAP_SYS_ADMIN = 18, 21

RESOLVE_NO_SYMLINKS = 0x4
MADV_POPULATE_WRITE = 23

_AT_FDCWD = -100
_AT_EMPTY_PATH = 0x1000
_AT_RECURSIVE = 0x8000
_EPOLL_CTL_ADD = 1
_OPEN_TREE_CLONE = 0x1
_MOVE_MOUNT_F_EMPTY_PATH, _MOVE_MOUNT_T_EMPTY_PATH = 0x4, 0x40
_MS_PRIVATE = 0x40000
_PR_SET_SECCOMP = 22
_SECCOMP_MODE_FILTER = 2
_CAPABILITY_VERSION_3 = 0x20080522
_PR_CAP_AMBIENT, _PR_CAP_AMBIENT_RAISE = 47, 2
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3

# Calls added since Linux 5.1 have one number on every architecture.
_OPEN_TREE, _MOVE_MOUNT, _CLOSE_RANGE, _OPENAT2, _MOUNT_SETATTR = 428, 429, 436, 437, 442
_KCMP, _KCMP_FILES = {"x86_64": 312, "aarch64": 272}.get(os.uname().machine), 2

_libc = ctypes.CDLL(None, use_errno=True)
_FUNCTIONS = {
    name: getattr(_libc, name)
    for name in (
        "unshare",
        "setns",
        "mount",
        "prctl",
        "capset",
        "syncfs",
        "madvise",
        "epoll_ctl",
        "inotify_init1",
        "inotify_add_watch",
        "syscall",
    )
}
_memmem = ctypes.PYFUNCTYPE(ctypes.c_void_p, *[ctypes.c_char_p, ctypes.c_size_t] * 2)(
    ("memmem", _libc)
)


def _call(name: str, *arguments: int | bytes | None) -> int:
    # A plain int would go as 32 bits, and leave the rest of a variadic argument to chance.
    words = (ctypes.c_long(value) if isinstance(value, int) else value for value in arguments)
    result: int = _FUNCTIONS[name](*words)
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
    return result


def unshare(flags: int) -> None:
    _call("unshare", flags)


def setns(fd: int, flags: int) -> None:
    _call("setns", fd, flags)


def mount(filesystem: str, target: str, flags: int, options: str = "") -> None:
    name = filesystem.encode()
    _call("mount", name, os.fsencode(target), name, flags, options.encode())


def bind(source: str, target: str) -> None:
    """Mounts `source`, with all that is mounted beneath it."""
    _call("mount", os.fsencode(source), os.fsencode(target), None, MS_BIND | MS_REC, None)


def close_range(first: int) -> None:
    """Closes all from `first` on. In some builds of Python, `os.closerange` tries each number."""
    _call("syscall", _CLOSE_RANGE, first, 2**31 - 1, 0)


def openat2(path: str, flags: int, resolve: int) -> int:
    how = struct.pack("QQQ", flags | os.O_CLOEXEC, 0, resolve)
    return _call("syscall", _OPENAT2, _AT_FDCWD, os.fsencode(path), how, len(how))


def open_tree(fd: int) -> int:
    """Returns a detached copy of the mounts at and beneath `fd`."""
    flags = _OPEN_TREE_CLONE | os.O_CLOEXEC | _AT_EMPTY_PATH | _AT_RECURSIVE
    return _call("syscall", _OPEN_TREE, fd, b"", flags)


def mount_setattr(tree: int, attributes: int, userns: int = 0, *, recursive: bool = True) -> None:
    """This also makes the mounts private, so that no later mount of the host appears in them."""
    change = struct.pack("QQQQ", attributes, 0, _MS_PRIVATE, userns)
    flags = _AT_EMPTY_PATH | (_AT_RECURSIVE if recursive else 0)
    _call("syscall", _MOUNT_SETATTR, tree, b"", flags, change, len(change))


def move_mount(tree: int, target: str) -> None:
    path = os.fsencode(target)
    _call("syscall", _MOVE_MOUNT, tree, b"", _AT_FDCWD, path, _MOVE_MOUNT_F_EMPTY_PATH)


def move_mount_onto(tree: int, target: int) -> None:
    """The target is a descriptor, and so may be a symbolic link itself."""
    flags = _MOVE_MOUNT_F_EMPTY_PATH | _MOVE_MOUNT_T_EMPTY_PATH
    _call("syscall", _MOVE_MOUNT, tree, b"", target, b"", flags)


def epoll_add(epoll: int, fd: int, events: int, token: int) -> None:
    """Is `register` of `select.epoll`, whose `poll` then gives the token in place of `fd`."""
    # The data follows the events at once on x86-64, and after four more bytes elsewhere.
    _call("epoll_ctl", epoll, _EPOLL_CTL_ADD, fd, struct.pack("Iiii", events, token, token, 0))


def inotify_init() -> int:
    return _call("inotify_init1", os.O_NONBLOCK | os.O_CLOEXEC)


def inotify_add_watch(fd: int, path: str, mask: int) -> int:
    return _call("inotify_add_watch", fd, os.fsencode(path), mask)


@contextlib.contextmanager
def using_files_as(uid: int, gid: int) -> Iterator[None]:
    """Has this thread alone use files with those ids, by setfsuid and setfsgid."""
    own_gid, own_uid = _libc.setfsgid(gid), _libc.setfsuid(uid)
    try:
        yield
    finally:
        _libc.setfsuid(own_uid)
        _libc.setfsgid(own_gid)


def madvise(address: int, length: int, advice: int) -> None:
    _call("madvise", address, length, advice)


def keep_freed_memory() -> None:
    """Has malloc reuse large buffers, since a new one costs a fault for each of its pages."""
    _libc.mallopt(_M_MMAP_THRESHOLD, 1 << 20)
    _libc.mallopt(_M_TRIM_THRESHOLD, 8 << 20)


def memmem(haystack: bytes, needle: bytes) -> bool:
    return _memmem(haystack, len(haystack), needle, len(needle)) is not None


def syncfs(fd: int) -> None:
    _call("syncfs", fd)


def clear_write_errors(fd: int) -> None:
    """Has the next `syncfs` of `fd` report only later failures, and not those of a past outage."""
    with contextlib.suppress(OSError):
        syncfs(fd)


def share_descriptors(thread: int, other: int) -> bool:
    """Asks kcmp whether the two have one table of descriptors. Says no if it cannot tell."""
    try:
        return bool(_KCMP) and _call("syscall", _KCMP, thread, other, _KCMP_FILES, 0, 0) == 0
    except OSError:
        return False


def capset_none() -> None:
    """Empties the effective, permitted and inheritable sets, each of two 32-bit words."""
    header = ctypes.create_string_buffer(struct.pack("Ii", _CAPABILITY_VERSION_3, 0))
    _call("capset", ctypes.addressof(header), bytes(24))


def raise_ambient(capability: int) -> None:
    _call("prctl", _PR_CAP_AMBIENT, _PR_CAP_AMBIENT_RAISE, capability, 0, 0)


def seccomp(program: bytes) -> None:
    instructions = ctypes.create_string_buffer(program)
    sock_fprog = struct.pack("HP", len(program) // 8, ctypes.addressof(instructions))
    _call("prctl", _PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, sock_fprog, 0, 0)
