"""Init's executable, as a descriptor. A backend executes that, so it is mounted in no sandbox."""

import errno
import fcntl
import functools
import os

from nodeagent import init
from nodeagent.model.errors import HostError, shortage

_MFD_EXEC = 0x10
_SEALS = fcntl.F_SEAL_SEAL | fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_WRITE


@functools.cache
def init_program() -> int:
    """Returns a sealed copy in memory, which all sandboxes share and none can read or change.

    The installed file would not do: on a rootless node a sandbox's uid may own it (CVE-2019-5736).
    """
    try:
        content = init.PROGRAM.read_bytes()
        with open(_executable_memfd(), "wb") as file:
            file.write(content)
            file.flush()
            fcntl.fcntl(file, fcntl.F_ADD_SEALS, _SEALS)
            program = os.open(f"/proc/self/fd/{file.fileno()}", os.O_RDONLY)
    except FileNotFoundError:
        raise HostError(
            f"{init.PROGRAM} has not been built; install nodeagent with pip, which compiles it"
        ) from None
    except OSError as error:
        raise shortage(error) or HostError(
            f"cannot load init into memory: {error.strerror}; vm.memfd_noexec must be 0 or 1"
        ) from None
    os.fchmod(program, 0o111)
    return program


def _executable_memfd() -> int:
    flags = os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING
    try:
        return os.memfd_create("nodeagent-init", flags | _MFD_EXEC)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        return os.memfd_create("nodeagent-init", flags)  # Before Linux 6.3, all are executable.
