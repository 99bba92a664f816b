"""Connections that are forwarded to a server inside a sandbox."""

import asyncio
import hashlib
import os
import socket

import pytest

from nodeagent import AsyncClient
from nodeagent.model.errors import SandboxStateError
from tests.rigs.nodes import first_output

DIGEST_SERVER = """
import hashlib, socket, sys
listener = socket.create_server((sys.argv[1], 3000), family=10 if ":" in sys.argv[1] else 2)
print(flush=True)
while peer := listener.accept()[0]:
    peer.sendall(b"hello ")
    peer.sendall(hashlib.file_digest(peer.makefile("rb"), "md5").hexdigest().encode())
    peer.close()
"""


def serving(node, address, spec=None):
    sandbox = node.client.launch(["python3", "-c", DIGEST_SERVER, address], spec)
    first_output(sandbox)
    return sandbox


@pytest.mark.parametrize("address", ["127.0.0.1", "::1"])
def test_a_server_inside_is_reached_from_the_command_line(any_node, address):
    sandbox, data = serving(any_node, address), os.urandom(5_000_000)
    command = ("--address", any_node.address, "port-forward", sandbox.id, ":3000")
    with any_node.account.start(*command) as forward:
        port = int(forward.stdout.readline().split()[2].partition(":")[2])
        for _ in range(2):
            with socket.create_connection(("127.0.0.1", port)) as peer:
                assert peer.recv(6) == b"hello "
                peer.sendall(data)
                peer.shutdown(socket.SHUT_WR)
                assert peer.makefile().read() == hashlib.md5(data).hexdigest()
        sandbox.stop()
        assert (forward.wait(), forward.stderr.read()) == (0, "nodeagent: the sandbox has ended\n")


def test_it_reaches_the_sandboxs_loopback_and_not_the_nodes(node, origin):
    async def talk():
        async with AsyncClient(node.address) as client:
            return b"".join([data async for data in client.sandbox(sandbox.id).connect(3000, b"")])

    sandbox = serving(node, "127.0.0.1", {"socket_only": True})
    assert asyncio.run(talk()) == b"hello " + hashlib.md5().hexdigest().encode()
    with pytest.raises(SandboxStateError, match="nothing in the sandbox listens"):
        list(sandbox.connect(origin.port, b""))
    assert origin.connections == 0
