"""An idle launcher keeps a child that has a sandbox's network already."""

import os
from pathlib import Path

from nodeagent.launcher import spares
from tests.rigs.nodes import Node, eventually

SHOW = "readlink /proc/self/ns/net; tail -n +2 /proc/net/route | wc -l"


def network_of(pid):
    return os.readlink(f"/proc/{pid}/ns/net")


def prepared_network(node):
    def find():
        waiting = [each.pid for each in node.launcher.children() if each.name() == spares.NAME]
        own = (pid for pid in waiting if network_of(pid) != network_of("self"))
        routed = (pid for pid in own if Path(f"/proc/{pid}/net/route").read_text().count("\n") > 1)
        # An open descriptor keeps the kernel from giving its number to another namespace.
        return next((open(f"/proc/{pid}/ns/net", "rb") for pid in routed), None)

    return eventually(find)


def name_of(namespace):
    return os.readlink(f"/proc/self/fd/{namespace.fileno()}")


def test_a_prepared_network_goes_to_one_sandbox_and_only_to_one_that_may_have_it(anyone):
    with Node(anyone, {}) as node:
        with prepared_network(node) as prepared:
            assert node.out(SHOW).split() == [name_of(prepared), "1"]
            assert name_of(prepared) not in node.out(SHOW).split()
        with prepared_network(node) as prepared:
            network, routes = node.out(SHOW, {"socket_only": True}).split()
            assert network not in (name_of(prepared), network_of("self"))
            assert routes == "0"


def test_a_proxy_that_is_started_again_has_the_nodes_network(root):
    with Node(root, {}) as node, prepared_network(node):
        (first,) = eventually(lambda: node.proxies)
        first.kill()
        (second,) = eventually(lambda: [each for each in node.proxies if each != first])
        assert network_of(second.pid) == network_of("self")
