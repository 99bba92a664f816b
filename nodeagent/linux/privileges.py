"""Giving up privileges. The only module that uses python-prctl, which is under the GPL."""

import os
import signal
from collections.abc import Collection

import prctl

from nodeagent.linux import syscalls

with open("/proc/sys/kernel/cap_last_cap") as _file:
    # By number, because the library has no names for the newest ones.
    _CAPABILITIES = range(int(_file.read()) + 1)


def empty_bounding_set(but: Collection[int] = ()) -> None:
    """This needs CAP_SETPCAP, so call it before a change of uid."""
    prctl.capbset.drop(*(each for each in _CAPABILITIES if each not in but))


def become(uid: int) -> None:
    """Leaves root for good. The kernel clears the permitted, effective and ambient sets."""
    become_user(uid, uid, ())


def become_user(uid: int, gid: int, groups: Collection[int]) -> None:
    os.setgroups([*groups])
    os.setresgid(gid, gid, gid)
    os.setresuid(uid, uid, uid)


def become_keeping(uid: int | None, kept: Collection[int]) -> None:
    """Changes to the uid, if one is given, and leaves the next program only those capabilities."""
    empty_bounding_set(but=kept)
    prctl.set_keepcaps(True)
    if uid is not None:
        become(uid)
    for capability in kept:
        prctl.set_caps((capability, prctl.CAP_INHERITABLE, True))
        # A change of uid clears these, and execve may need one to reach a program in a home.
        prctl.set_caps((capability, prctl.CAP_EFFECTIVE, True))
        syscalls.raise_ambient(capability)
    prctl.set_no_new_privs(1)


def keep_only(capability: int) -> None:
    """Gives up every other capability."""
    for own in (prctl.cap_effective, prctl.cap_permitted, prctl.cap_inheritable):
        own.limit(capability)


def drop_capabilities() -> None:
    """Empties the process's own sets, and lets no program that it executes refill them."""
    syscalls.capset_none()
    prctl.set_no_new_privs(1)


def forbid_new_privileges() -> None:
    """From now on, no setuid program and no file capability has any effect."""
    prctl.set_no_new_privs(1)


def hide_memory() -> None:
    """Until the next exec, no process of the same uid can trace this one or read its /proc."""
    prctl.set_dumpable(0)


def set_name(name: str) -> None:
    prctl.set_name(name)


def die_with_parent() -> None:
    prctl.set_pdeathsig(signal.SIGKILL)
