"""Connections that have not finished their TLS handshake."""

import ssl

from tests.gateway.conftest import head, rest_of
from tests.rigs.gateways import Gateway
from tests.rigs.pki import Pki


def test_only_so_many_wait_and_they_lock_nobody_out(node):
    pki = Pki(node.account.directory(), ["localhost"])
    files = {"cert": str(pki.certificate), "key": str(pki.key)}
    context = ssl.create_default_context(cafile=pki.ca)
    with Gateway(node, {"ours": {}}, tls=files, limits={"connections": 3}) as gateway:
        request = head(gateway, "Connection: close", asking="GET /v1/models")
        assert b"HTTP" not in rest_of(gateway.connect(request))
        oldest, *others = (gateway.connect() for _ in range(4))
        oldest.settimeout(30)  # After a minute it would be closed anyway.
        assert rest_of(oldest) == b""

        # This client sends its request in one piece with the end of its handshake.
        incoming, outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        tls = context.wrap_bio(incoming, outgoing, server_hostname="localhost")
        with gateway.connect() as connection:
            while True:
                try:
                    tls.write(request)
                    break
                except ssl.SSLWantReadError:
                    connection.sendall(outgoing.read())
                    incoming.write(connection.recv(65536))
            connection.sendall(outgoing.read())
            while True:
                try:
                    assert tls.read(12) == b"HTTP/1.1 200"
                    break
                except ssl.SSLWantReadError:
                    assert incoming.write(connection.recv(65536))
    for each in others:  # These were still waiting when the gateway stopped.
        each.close()
