"""A workload that fills sockets on its own loopback, and what must hold for it."""

from tests.rigs.nodes import first_output

MI = 1024**2

FILL = """
import contextlib, signal, socket, struct, sys
kind, count = sys.argv[1], int(sys.argv[2])
listener = socket.create_server(("127.0.0.1", 0), backlog=4096)

def tcp():
    sender = socket.create_connection(listener.getsockname())
    return sender, listener.accept()[0] if kind == "tcp" else None

def udp():
    receiver, sender = (socket.socket(type=socket.SOCK_DGRAM) for _ in range(2))
    receiver.bind(("127.0.0.1", 0))
    sender.connect(receiver.getsockname())
    return sender, receiver

def netlink():
    return socket.socket(socket.AF_NETLINK, socket.SOCK_RAW), None

make = {"tcp": tcp, "unaccepted": tcp, "udp": udp, "unix": socket.socketpair, "netlink": netlink}
pairs = [make[kind]() for _ in range(count)]
# To netlink this is a request that it does not know, which it sends back with its error.
data = struct.pack("IHHII", 32768, 9999, 1, 0, 0).ljust(32768, b"x")
sent = 0
for sender, _ in pairs:
    sender.setblocking(False)
    with contextlib.suppress(OSError):
        for _ in range({"tcp": 64, "unaccepted": 3}.get(kind, 8)):
            sent += sender.send(data)
print(sent, flush=True)
signal.pause()
"""
"""No socket is offered more than 2Mi, so that a failing test takes little of the host."""


def filling(kind, count):
    return ["python3", "-S", "-c", FILL, kind, str(count)]


def check_full_sockets(node):
    """With room, 300 connections would take 600Mi."""
    with node.client.launch(filling("tcp", 50), {"limits": {"memory": "1Gi"}}) as roomy:
        assert 64 * MI < int(first_output(roomy)) < roomy.info().usage.memory_bytes

    sandbox = node.client.launch(filling("tcp", 300), {"limits": {"memory": "64Mi"}})
    for event in sandbox.attach():
        if hasattr(event, "data"):
            assert int(event.data) < sandbox.info().usage.memory_peak_bytes < 128 * MI
            break
    else:  # On cgroup v2 they leave the program no memory of its own.
        assert sandbox.wait().outcome.reason == "out_of_memory"
        assert 48 * MI < sandbox.info().usage.memory_peak_bytes < 128 * MI
    sandbox.stop(0)
