"""What no cgroup is charged for is found, and the host's table is walked only where it must be."""

import contextlib
import os
import socket
import struct
import subprocess
import threading

import pytest

from nodeagent.linux import backlogs, socket_tables
from tests.rigs.network import fresh_network

COUNT, DATA = 12, bytes(10_000)
FAMILIES = {"127.0.0.1": socket.AF_INET, "::1": socket.AF_INET6}


@pytest.mark.parametrize("other_listeners", [0, 300])
@pytest.mark.parametrize("host", FAMILIES)
def test_connections_count_until_they_are_accepted(root, host, other_listeners):
    def listen():
        return stack.enter_context(socket.create_server((host, 0), family=FAMILIES[host]))

    thread = threading.get_native_id()
    with fresh_network(), contextlib.ExitStack() as stack:
        listener, *_ = (listen() for _ in range(1 + other_listeners))
        for _ in range(COUNT):
            stack.enter_context(socket.create_connection(listener.getsockname()[:2])).sendall(DATA)
        assert socket_tables.uncharged_bytes(thread) >= COUNT * len(DATA)
        for _ in range(COUNT):
            stack.enter_context(listener.accept()[0])
        assert socket_tables.uncharged_bytes(thread) == 0
        assert backlogs.are_empty(thread)


def test_another_namespace_is_asked_and_the_thread_comes_back(root):
    home = os.readlink("/proc/thread-self/ns/net")
    with contextlib.ExitStack() as stack:
        with fresh_network():
            listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
            stack.enter_context(socket.create_connection(listener.getsockname())).sendall(DATA)
            other = stack.enter_context(subprocess.Popen(["cat"], stdin=subprocess.PIPE))
        assert not backlogs.are_empty(other.pid)
        listener.accept()[0].close()
        assert backlogs.are_empty(other.pid)
    assert not backlogs.are_empty(other.pid)
    assert os.readlink("/proc/thread-self/ns/net") == home


def test_the_queue_of_a_single_netlink_socket_counts(root):
    """The kernel does not know the request, and sends it back with its error."""
    request = struct.pack("IHHII", len(DATA), 9999, 1, 0, 0).ljust(len(DATA))
    with fresh_network():
        assert socket_tables.uncharged_bytes(threading.get_native_id()) == 0
        with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW) as netlink:
            netlink.send(request)
            assert socket_tables.uncharged_bytes(threading.get_native_id()) >= len(DATA)
