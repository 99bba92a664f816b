"""Compiles a profile's system call rules to BPF.

There are two filters, since in one libseccomp lets a plain allow swallow a rule with conditions.
The kernel runs both and obeys the stricter; between two errors, the one that was loaded last.
"""

import errno
import fcntl
import functools
import itertools
import os
import socket
import stat
import termios

import pyseccomp as seccomp

from nodeagent.linux import syscalls
from nodeagent.model.profile import Condition, Guard

_CONSTANTS = {
    **{name: value for name, value in vars(syscalls).items() if name.startswith("CLONE_")},
    **{name: int(value) for name, value in vars(socket).items() if name.startswith("AF_")},
    "NETLINK_ROUTE": socket.NETLINK_ROUTE,
    "INIT_PID": 1,
    "NO_OFFSET": 0,
    "S_ISUID": stat.S_ISUID,
    "S_ISGID": stat.S_ISGID,
    "O_CREAT": os.O_CREAT,
    "O_TMPFILE": os.O_TMPFILE & ~os.O_DIRECTORY,
    "F_SETSIG": fcntl.F_SETSIG,
    "TIOCSTI": termios.TIOCSTI,
    "TIOCLINUX": termios.TIOCLINUX,
}
_LOW_HALF = 0xFFFFFFFF
_UNKNOWN_CALL = -1
_BINARY_TREE = 2


def allow_filter(calls: tuple[str, ...]) -> bytes:
    allowed = _new_filter(seccomp.ERRNO(errno.ENOSYS))
    for call in filter(_is_known, calls):
        allowed.add_rule(seccomp.ALLOW, call)
    return _export(allowed)


@functools.cache
def guard_filter(*groups: tuple[Guard, ...], faked: tuple[str, ...] = ()) -> bytes:
    """The `faked` calls return 0 and do nothing."""
    guarded = _new_filter(seccomp.ALLOW)
    for call in filter(_is_known, faked):
        guarded.add_rule(seccomp.ERRNO(0), call)
    for guard in itertools.chain(*groups):
        refusal = seccomp.ERRNO(getattr(errno, guard.error))
        for call in filter(_is_known, guard.calls):
            for comparisons in itertools.product(*map(_alternatives, guard.when)):
                guarded.add_rule(refusal, call, *comparisons)
    return _export(guarded)


def _new_filter(default: int) -> seccomp.SyscallFilter:
    rules = seccomp.SyscallFilter(default)
    rules.set_attr(seccomp.Attr.ACT_BADARCH, seccomp.KILL_PROCESS)
    rules.set_attr(seccomp.Attr.CTL_OPTIMIZE, _BINARY_TREE)
    return rules


def _is_known(call: str) -> bool:
    return bool(seccomp.resolve_syscall(seccomp.Arch.NATIVE, call) != _UNKNOWN_CALL)


def _alternatives(condition: Condition) -> list[seccomp.Arg]:
    """Returns comparisons, any one of which makes the condition hold."""
    index = condition.argument
    bits = [_CONSTANTS[name] for name in condition.has_any]
    comparisons = [seccomp.Arg(index, seccomp.MASKED_EQ, bit, bit) for bit in bits]
    # The kernel reads these arguments as 32 bits, so the high half must not hide a match.
    values = [_CONSTANTS[name] for name in condition.is_any]
    if excepted := {_CONSTANTS[name] for name in condition.is_none}:
        values += [value for value in range(max(excepted)) if value not in excepted]
        comparisons.append(seccomp.Arg(index, seccomp.GT, max(excepted)))
    return comparisons + [seccomp.Arg(index, seccomp.MASKED_EQ, _LOW_HALF, v) for v in values]


def _export(rules: seccomp.SyscallFilter) -> bytes:
    with open(os.memfd_create("seccomp"), "w+b") as file:
        rules.export_bpf(file)
        file.seek(0)
        return file.read()
