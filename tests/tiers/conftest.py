"""One node for each backend, on which a request that names no tier gets that backend."""

import pytest

from tests.conftest import CONFIG
from tests.proxy.conftest import https, pki, secret_file, site_config  # noqa: F401
from tests.rigs.inits import sanitized_init, with_init
from tests.rigs.needs import need_program
from tests.rigs.nodes import POOL, SLOWNESS, Node
from tests.rigs.roots import small_image, stock

OWN_STACK = "gvisor, own stack"
SANITIZED = "bubblewrap, sanitized"
BACKENDS = {
    "bubblewrap": {},
    SANITIZED: {},
    "gvisor": {"defaults": {"tier": "untrusted"}},
    OWN_STACK: {"defaults": {"tier": "untrusted"}, "gvisor": {"network": "own"}},
}


@pytest.fixture(scope="session")
def nodes_by_backend(root, site_config):  # noqa: F811
    started = {}

    def node_for(backend):
        if backend not in started:
            need_program("runsc")
            hosts = CONFIG["network"]["hosts"] | site_config["network"]["hosts"]
            network = site_config["network"] | {"hosts": hosts}
            config = site_config | {"network": network, "allow_root": True} | BACKENDS[backend]
            before = with_init(sanitized_init(root.directory())) if backend == SANITIZED else ()
            started[backend] = Node(root, config | (POOL if SLOWNESS == 1 else {}), before)
            started[backend].backend = backend.partition(",")[0]
        return started[backend]

    yield node_for
    for each in started.values():
        each.close()


@pytest.fixture(params=["bubblewrap", "gvisor"])
def either(request, nodes_by_backend):
    yield (node := nodes_by_backend(request.param))
    node.stop_sandboxes()


@pytest.fixture(params=["bubblewrap", "gvisor", SANITIZED])
def any_init(request, nodes_by_backend):
    """Both backends, and then an init that is built with the sanitizers."""
    yield (node := nodes_by_backend(request.param))
    node.stop_sandboxes()


@pytest.fixture(params=["bubblewrap", "gvisor", pytest.param(OWN_STACK, marks=pytest.mark.guest)])
def any_stack(request, nodes_by_backend):
    """Newer kernels refuse gVisor its own network stack, so the guest's is used for that."""
    yield (node := nodes_by_backend(request.param))
    node.stop_sandboxes()


@pytest.fixture(params=["bubblewrap", "gvisor", "ordinary user"])
def everywhere(request, nodes_by_backend):
    """Both backends as root, and then an ordinary user's node. Each has the image `small`."""
    if request.param in BACKENDS:
        node = nodes_by_backend(request.param)
    else:
        node = request.getfixturevalue("user_node")
        node.backend = "bubblewrap"
    stock(node, "small", small_image)
    yield node
    node.stop_sandboxes()
    for each in node.client.snapshots():
        node.client.delete_snapshot(each.name, agent=each.agent)
