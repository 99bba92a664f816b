"""A small network of the test's own, for what loopback cannot stand in for."""

import contextlib
import os
import socket
import struct
import subprocess
import threading

from nodeagent.linux import syscalls


@contextlib.contextmanager
def fresh_network():
    """Moves this thread, and so the sockets and children that it makes, to a new namespace."""
    home = os.open("/proc/thread-self/ns/net", os.O_RDONLY)
    syscalls.unshare(syscalls.CLONE_NEWNET)
    try:
        ip("link set lo up")
        yield
    finally:
        syscalls.setns(home, syscalls.CLONE_NEWNET)
        os.close(home)


def ip(words):
    subprocess.run(["ip", *words.split()], check=True)


def serve_address(address):
    """Delivers here an address that no interface has, and that so is not the node's own."""
    ip(f"route add local {address} dev lo")


class Resolver:
    """A DNS server on 127.0.0.1 that gives A records, and remembers every name it was asked."""

    def __init__(self, addresses, directory):
        self.addresses = addresses
        self.asked = []
        self.ignores = ()
        """The endings of names that get no answer."""
        self._socket = socket.socket(type=socket.SOCK_DGRAM)
        self._socket.bind(("127.0.0.1", 53))
        threading.Thread(target=self._serve, daemon=True).start()
        config = directory / "resolv.conf"
        config.write_text("nameserver 127.0.0.1\nsearch corp.test\noptions ndots:5\n")
        config.chmod(0o644)
        # Under systemd it is a link into /run, which the tests have emptied.
        script = (
            'real=$(readlink -m /etc/resolv.conf); [ -e "$real" ] || install -D /dev/null "$real"; '
            f'mount --bind {config} "$real" && exec "$@"'
        )
        self.before = ["unshare", "--mount", "sh", "-c", script, "sh"]
        """What to start a node with, so that it uses this server."""

    def _serve(self):
        while True:
            query, client = self._socket.recvfrom(512)
            labels, end = [], 12
            while length := query[end]:
                labels.append(query[end + 1 : end + 1 + length].decode())
                end += 1 + length
            self.asked.append(name := ".".join(labels))
            if name.endswith(self.ignores):
                continue
            found = self.addresses.get(name, []) if query[end + 2] == 1 else []
            flags = 0x8180 if name in self.addresses else 0x8183
            reply = query[:2] + struct.pack("!5H", flags, 1, len(found), 0, 0) + query[12 : end + 5]
            for address in found:
                reply += struct.pack("!3HIH", 0xC00C, 1, 1, 0, 4) + socket.inet_aton(address)
            self._socket.sendto(reply, client)
