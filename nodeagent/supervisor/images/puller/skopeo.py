"""Runs skopeo in bubblewrap, where it sees the system's programs, one directory and one login."""

import json
import os
import resource
import socket
import ssl
import subprocess
from collections.abc import Iterator

from nodeagent.ipc.launcher import SYSTEM_PATH
from nodeagent.linux import channel, privileges, syscalls
from nodeagent.supervisor.images.puller import network
from nodeagent.supervisor.images.puller.messages import Pull

_SYSTEM = ("/usr", "/lib", "/lib64", "/etc/ld.so.cache")
_DEFAULTS_IN_USR = ("/usr/share/containers", "/usr/local/etc")
_STAGE, _OUTPUT = "/tmp", "/image"
_LOGIN, _ROOTS = "/etc/auth.json", "/etc/roots.pem"
_MAX_MEMORY = 1 << 30
_MS_BIND = 0x1000
_SAFE = syscalls.MS_NOSUID | syscalls.MS_NODEV | syscalls.MS_NOEXEC
_WITH_OWN_PROC = ("unshare", "--map-current-user", "--pid", "--kill-child", "--mount-proc")
"""bubblewrap needs a /proc of the PID namespace that it is in, and the host's is not."""


def give_up_privileges(uid: int | None) -> None:
    if uid is not None:
        privileges.empty_bounding_set()
        privileges.become(uid)
    privileges.drop_capabilities()


def start(
    request: Pull, relay: socket.socket, lifeline: int, errors: int
) -> subprocess.Popen[bytes]:
    """Has skopeo download into the current directory. No thread may be running yet.

    The listeners of its network are sent over `relay`.
    """

    def confine() -> None:
        network.enter(request.reference.registry, relay)
        if request.uid is not None:
            syscalls.unshare(syscalls.CLONE_NEWNS)
            syscalls.mount("proc", "/proc", _SAFE)
            syscalls.mount(".", _STAGE, _MS_BIND)  # That uid cannot search the directories above.
        # Not RLIMIT_AS, since Go reserves far more than it uses.
        resource.setrlimit(resource.RLIMIT_DATA, (_MAX_MEMORY, _MAX_MEMORY))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        give_up_privileges(request.uid)
        privileges.die_with_parent()

    reference = request.reference
    logins = {reference.registry: request.login} if request.login else {}
    contents = {
        _LOGIN: json.dumps({"auths": logins}),
        _ROOTS: "".join(map(ssl.DER_cert_to_PEM_cert, _certificates(request.network.roots))),
        "/etc/containers/registries.conf": "",
        "/etc/hosts": "127.0.0.1 localhost\n::1 localhost\n",
        "/etc/nsswitch.conf": "hosts: files\n",
    }
    files = {path: channel.memfd_with(text.encode()) for path, text in contents.items()}
    argv = [*_WITH_OWN_PROC] if request.uid is None else []
    argv += [request.bubblewrap, "--unshare-all", "--unshare-user", "--share-net"]
    argv += ["--disable-userns", "--die-with-parent", "--dev", "/dev", "--proc", "/proc"]
    for path in _SYSTEM:
        argv += ["--ro-bind-try", path, path]
    for path in filter(os.path.isdir, _DEFAULTS_IN_USR):
        argv += ["--tmpfs", path, "--remount-ro", path]
    if not (program := request.skopeo).startswith("/usr/"):  # Its uid may be unable to reach it.
        files[program := "/skopeo"] = os.open(request.skopeo, os.O_RDONLY)
    for path, fd in files.items():
        argv += ["--perms", "0500" if path == program else "0400", "--file", str(fd), path]
    argv += ["--bind", request.directory if request.uid is None else _STAGE, _OUTPUT]
    argv += ["--remount-ro", "/dev", "--remount-ro", "/", "--chdir", "/", "--"]
    argv += [program, "--insecure-policy", "copy", "--quiet", "--remove-signatures"]
    # This format keeps the manifest and the config as the registry has them.
    argv += ["--src-tls-verify=true", "--authfile", _LOGIN, f"docker://{reference}"]
    argv += [f"dir:{_OUTPUT}"]
    environment = {
        "PATH": SYSTEM_PATH,
        "HOME": "/nonexistent",
        "SSL_CERT_FILE": _ROOTS,
        "HTTPS_PROXY": network.PROXY_URL,
        "HTTP_PROXY": network.PROXY_URL,
        "GOMAXPROCS": "2",
    }
    try:
        return subprocess.Popen(
            argv,
            stdin=subprocess.DEVNULL,
            stdout=lifeline,
            stderr=errors,
            env=environment,
            pass_fds=[*files.values()],
            preexec_fn=confine,  # noqa: PLW1509
        )
    finally:
        channel.close_all([*files.values()])


def _certificates(joined: bytes) -> Iterator[bytes]:
    """Splits certificates in DER. Each starts with a tag, the size of its length, and that."""
    while joined:
        start = 2 + (joined[1] & 0x7F)
        end = start + int.from_bytes(joined[2:start])
        yield joined[:end]
        joined = joined[end:]
