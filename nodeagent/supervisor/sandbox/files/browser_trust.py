"""Has Chromium, and whatever else uses the NSS database in the home, trust a sandbox's own roots.

That database may outlive the sandbox and hold a user's certificates, so it is never opened. Its
list of modules gains one fixed entry, which names a second database that goes with the sandbox.
All of it blocks.
"""

import io
import os
import stat
from collections.abc import Iterable, Mapping

from nodeagent.linux.mountinfo import is_within
from nodeagent.model.plan import RUN, MountKind, PlannedMount
from nodeagent.supervisor.egress import nss
from nodeagent.supervisor.sandbox.files.calls import FileCalls
from nodeagent.supervisor.sandbox.files.writing import Writer

DATABASE_DIR = f"{RUN}/nssdb"

_ENTRY = nss.module_entry(DATABASE_DIR)
_MAX_MODULE_LIST = 32 * 1024


def install(
    calls: FileCalls, roots: Iterable[bytes], env: Mapping[str, str], mounts: Iterable[PlannedMount]
) -> str | None:
    """Returns the list of modules that it added to. Raises OSError if the home forbids that."""
    writer = Writer(calls, allows_unnamed=False)
    writer.make_directories(DATABASE_DIR.encode())
    database = io.BytesIO(nss.database(roots))
    writer.write_file(f"{DATABASE_DIR}/{nss.FILE_NAME}".encode(), database, 0o644)
    directory = _users_directory(writer, env)
    # Nothing that its owner did not ask for is left in a directory of the host.
    hosts = (mount.at for mount in mounts if mount.kind is MountKind.HOST)
    if os.path.isabs(directory) and not any(is_within(directory, at) for at in hosts):
        writer.make_directories(directory.encode())
        _add_entry(calls, (modules := f"{directory}/pkcs11.txt").encode())
        return modules
    return None


def _users_directory(writer: Writer, env: Mapping[str, str]) -> str:
    """Chromium prefers ~/.pki if it is there, so to make it would hide a database in the other."""
    data = env.get("XDG_DATA_HOME") or f"{env['HOME']}/.local/share"
    places = [os.path.normpath(each) for each in (f"{env['HOME']}/.pki/nssdb", f"{data}/pki/nssdb")]
    return next((each for each in places if writer.is_directory(each.encode())), places[0])


def _add_entry(calls: FileCalls, path: bytes) -> None:
    fd = calls.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW, 0o600)
    found = calls.fstat(fd)
    if stat.S_ISREG(found.mode) and found.size <= _MAX_MODULE_LIST:
        modules = calls.read(fd) if found.size else b""
        if _ENTRY not in modules:
            ends_entry = not modules or modules.endswith(b"\n\n")
            calls.write(fd, _ENTRY if ends_entry else b"\n\n" + _ENTRY)
    calls.close(fd)
