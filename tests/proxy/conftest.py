"""A node with secrets, and origins on the usual ports of a loopback address of their own."""

import contextlib
import os
import ssl
import sys
from pathlib import Path

import pytest
from msgspec.structs import asdict

from nodeagent.ipc.proxy import Configure, Deadlines, NetworkFacts
from tests.proxy.standalone import StandaloneProxy
from tests.rigs.nodes import POOL, Node
from tests.rigs.origins import WebOrigin
from tests.rigs.pki import Pki

ADDRESS = f"127.1.{os.getpid() >> 7 & 255}.{1 + (os.getpid() & 127)}"
NAMES = ["api.test", "other.test", "xn--bcher-kva.test", "a.wild.test"]
SECRET = "sk-real+/=&0123456789abcdef"
FROM_ENV = "env-secret-0123456789"
SPARE_PORT = 8443
SHORT, OUT_OF_REACH = 0.05, 3600
INSPECTED = [{"allow": "api.test", "inspect": True}]

TOOLS = {"mounts": [{"path": sys.prefix}]}
"""Shows a sandbox the Python that runs the tests, with its clients."""
PYTHON = str(Path(sys.prefix, "bin/python"))


@pytest.fixture(scope="session")
def pki(root):
    return Pki(root.directory(), NAMES)


@pytest.fixture(scope="session")
def secret_file(root):
    return root.file(root.directory() / "vendor", SECRET + "\n")


@pytest.fixture(scope="session")
def site_config(pki, secret_file):
    hosts = ["api.test", "api.test:80", f"api.test:{SPARE_PORT}"]
    bound = {"file": str(secret_file), "hosts": hosts, "agents": ["*"]}
    return {
        "network": {
            "hosts": dict.fromkeys([*NAMES, "unnamed.test"], ADDRESS),
            "ca_files": [str(pki.ca)],
        },
        "mounts": [{"path": "/", "writable": True}],
        "secrets": {
            "vendor": bound | {"query": ["key"]},
            "plain": bound | {"allow_plaintext": True, "headers": ["X-Token"]},
            "unmasked": bound | {"mask": False},
            "theirs": bound | {"agents": ["someone"]},
            "missing": bound | {"file": f"{secret_file}-absent"},
            "from-env": {"env": "VENDOR_KEY", "hosts": hosts, "agents": ["*"]},
        },
    }


@pytest.fixture(scope="session")
def site_node(root, site_config):
    with Node(root, site_config | POOL, env={"VENDOR_KEY": FROM_ENV}) as node:
        yield node
        assert "in the proxy at" not in node.log


@pytest.fixture
def site(site_node):
    yield site_node
    site_node.stop_sandboxes()


@pytest.fixture
def https(pki):
    with WebOrigin(ADDRESS, 443, pki.server_context()) as server:
        yield server


@pytest.fixture
def http(root):
    with WebOrigin(ADDRESS, 80) as server:
        yield server


@pytest.fixture
def start(pki):
    """Starts a proxy on which the named deadlines are short, and all others out of reach."""
    with contextlib.ExitStack() as stack:

        def start(*short, rules=INSPECTED, upstream=None, credentials=None, before=(), **network):
            seconds = dict.fromkeys(asdict(Deadlines()), OUT_OF_REACH) | dict.fromkeys(short, SHORT)
            facts = {"pinned": {"api.test": (ADDRESS,)}, "has_upstream": bool(upstream)} | network
            roots = ssl.PEM_cert_to_DER_cert(pki.ca.read_text())
            configure = Configure(NetworkFacts(**facts), upstream, roots, Deadlines(**seconds))
            proxy = StandaloneProxy(configure, rules, credentials or {}, SECRET.encode(), before)
            return stack.enter_context(contextlib.closing(proxy))

        yield start


def allowing(*, secret=None, **rule):
    credentials = {"credentials": [{"env": "TOKEN", "secret": secret}]} if secret else {}
    hosts = ["api.test", f"api.test:{SPARE_PORT}"]
    return {"egress": [{"allow": host, **rule} for host in hosts], **credentials, **TOOLS}


@pytest.fixture(params=[{}, {"inspect": True}], ids=["tunnelled", "inspected"])
def either_way(request):
    return allowing(**request.param)
