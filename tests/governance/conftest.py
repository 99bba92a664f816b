import threading

import pytest

from tests.rigs.origins import RawOrigin

HOLD = """
import socket, sys
peer = socket.create_connection(("api.test", int(sys.argv[1])))
print(peer.recv(9).decode(), flush=True)
try:
    peer.recv(9)
finally:
    print("cut", flush=True)
    import time; time.sleep(999)
"""


@pytest.fixture
def held(root):
    """A server that greets, and counts the connections that have since ended."""

    def talk(peer):
        peer.sendall(b"open")
        try:
            peer.recv(1)
        finally:
            server.ended.release()

    with RawOrigin(talk) as server:
        server.ended = threading.Semaphore(0)
        server.command = ["python3", "-S", "-c", HOLD, str(server.port)]
        yield server
