"""What no cgroup is charged for is found, and the host's table is walked only where it must be."""

import contextlib
import socket
import threading

import pytest

from nodeagent.linux import socket_tables
from tests.rigs.network import fresh_network

COUNT, DATA = 12, bytes(10_000)
FAMILIES = {"127.0.0.1": socket.AF_INET, "::1": socket.AF_INET6}


@pytest.mark.parametrize("other_listeners", [3, 300])
@pytest.mark.parametrize("host", FAMILIES)
def test_connections_count_until_they_are_accepted(root, monkeypatch, host, other_listeners):
    def listen():
        return stack.enter_context(socket.create_server((host, 0), family=FAMILIES[host]))

    def uncharged():
        searched.clear()
        return socket_tables.uncharged_bytes(threading.get_native_id())

    searched, found = [], socket_tables._found
    monkeypatch.setattr(socket_tables, "_found", lambda *a: searched.append(a[0]) or found(*a))
    with fresh_network(), contextlib.ExitStack() as stack:
        listener, *_ = (listen() for _ in range(1 + other_listeners))
        for _ in range(COUNT):
            stack.enter_context(socket.create_connection(listener.getsockname()[:2])).sendall(DATA)
        assert uncharged() >= COUNT * len(DATA)
        for _ in range(COUNT):
            stack.enter_context(listener.accept()[0])
        assert uncharged() == 0
        assert (socket_tables._UNACCEPTED in searched) == (other_listeners > 256)
