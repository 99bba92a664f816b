"""A terminal from the sandbox's own devpts, so that `tty` and /dev/stdin work inside."""

import fcntl
import os
import termios

from nodeagent.launcher.steps import step

_IUTF8 = 0x4000


def open_controlling(size: tuple[int, int]) -> tuple[int, int]:
    """The master and the slave. The caller leads a session, and is already the sandbox's user."""
    with step("open a terminal"):
        master, slave = os.openpty()
        termios.tcsetwinsize(slave, size)
        settings = termios.tcgetattr(slave)
        settings[0] |= _IUTF8
        termios.tcsetattr(slave, termios.TCSANOW, settings)
        fcntl.ioctl(slave, termios.TIOCSCTTY, 0)
        return master, slave
