"""Debian 13 gives a home mode 700, so what has dropped its privileges cannot import from one."""

import os
import shlex
import sys
from pathlib import Path

import pytest

import nodeagent
from tests.rigs.nodes import Node
from tests.rigs.origins import WebOrigin
from tests.rigs.pki import Pki

CLOSED = [Path(sys.prefix, "lib"), Path(nodeagent.__file__).parent]
OWNER = 54322
KEY = "real-key-0123456789"


def closing_the_libraries(root):
    """Returns a command prefix, behind which the directories in CLOSED are as in a user's home."""
    steps = []
    for directory in CLOSED:
        cover = root.directory()
        os.chown(cover, OWNER, OWNER)
        for entry in directory.iterdir():
            place = cover / entry.name
            place.mkdir() if entry.is_dir() else place.touch()
            steps.append(["mount", "--bind", entry, place])
        steps.append(["mount", "--rbind", cover, directory])
    script = " && ".join(shlex.join(map(str, step)) for step in steps)
    return ["unshare", "--mount", "sh", "-c", f'{script} && exec "$@"', "-"]


@pytest.fixture(scope="module")
def pki(root):
    return Pki(root.directory(), ["api.test"])


@pytest.fixture(scope="module")
def https(pki):
    with WebOrigin(tls=pki.server_context()) as server:
        yield server


@pytest.fixture(scope="module")
def node(root, pki, https):
    key = root.file(root.directory() / "key", KEY)
    secret = {"file": str(key), "hosts": [f"api.test:{https.port}"], "agents": ["*"]}
    config = {
        "network": {"hosts": {"api.test": "127.0.0.1"}, "ca_files": [str(pki.ca)]},
        "secrets": {"key": secret},
    }
    with Node(root, config, closing_the_libraries(root)) as node:
        yield node


def test_the_proxy_intercepts_tls_and_adds_a_key(node, https):
    host = f"api.test:{https.port}"
    curl = f'curl -sSf -H "Authorization: Bearer $KEY" https://{host}'
    spec = {"egress": [{"allow": host}], "credentials": [{"env": "KEY", "secret": "key"}]}
    node.out(f"{curl} --http1.1 && {curl} --http2 --noproxy '*' --compressed", spec)
    assert [each["headers"]["Authorization"] for each in https.requests] == [f"Bearer {KEY}"] * 2


def test_a_snapshot_is_packed_and_unpacked(node):
    with node.client.launch() as original:
        original.files.write("note", "kept")
        original.snapshot("private")
    assert node.out("cat note", {"snapshot": "private"}) == "kept"
