"""Several real nodes behind one list of Unix sockets."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

from nodeagent import Client
from tests.rigs.nodes import Node


class Group:
    def __init__(self, nodes):
        self.nodes = {f"node-{n}": each for n, each in enumerate(nodes)}
        self.addresses = [each.address for each in nodes]
        self.account = nodes[0].account

    def client(self, **options):
        return Client(self.addresses, **options)

    def cli(self, *arguments, **options):
        return self.account.cli("--address", ",".join(self.addresses), *arguments, **options)

    def name_of_holder(self, sandbox_id):
        (name,) = (
            name
            for name, node in self.nodes.items()
            if sandbox_id in [each.id for each in node.client.sandboxes(all=True)]
        )
        return name

    def holder(self, sandbox_id):
        return self.nodes[self.name_of_holder(sandbox_id)]

    def others(self, node):
        return [each for each in self.nodes.values() if each is not node]


@contextlib.contextmanager
def group(account, size, *, shared, **config):
    if shared:
        config = {"state_dir": str(account.directory()), "volume": {"shared": True}} | config

    def start(n):
        return Node(account, config, env={"NODEAGENT_NODE_NAME": f"node-{n}"})

    with contextlib.ExitStack() as stack:
        with ThreadPoolExecutor(size) as pool:
            starts = [pool.submit(start, n) for n in range(size)]
        for each in starts:
            if not each.exception():
                stack.enter_context(each.result())
        yield Group([each.result() for each in starts])


@contextlib.contextmanager
def hung(node):
    node.supervisor.suspend()
    try:
        yield
    finally:
        node.supervisor.resume()


@contextlib.contextmanager
def stopped(node):
    """Stops the node as an upgrade does, and starts it again when the block ends."""
    node.close()
    try:
        yield
    finally:
        node.start()
