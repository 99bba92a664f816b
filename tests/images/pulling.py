"""The fixtures that the tests of pulling share: one registry, its front, and a node for them."""

import contextlib
import json
import os
import secrets
import subprocess
from dataclasses import dataclass

import pytest

from tests.rigs.images import PROGRAM, oci_files, tar_of
from tests.rigs.nodes import Node, eventually, free_port
from tests.rigs.pki import Pki
from tests.rigs.registries import LOGIN, Front, Registry

NAMES = ["registry.test", "front.test", "tokens.test", "blobs.test"]
FIND_MARK = ["/program", "find", "/mark"]


@dataclass
class Site:
    pki: Pki
    registry: Registry
    front: Front
    program: bytes
    spare_port: int
    """It is listed as a registry, and nothing listens there unless a test does."""

    def config(self, account, network=(), **images):
        directory = account.directory()
        login = account.file(directory / "login", f"{LOGIN}\n")
        login.chmod(0o600)
        hosts = [self.registry.host, self.front.host, f"localhost:{self.registry.port}"]
        hosts += [f"{name}:{self.spare_port}" for name in ("front.test", "localhost")]
        ca = account.file(account.directory() / "ca.pem", self.pki.ca.read_text())
        return {
            "images": {"registries": [{"host": h, "login_file": str(login)} for h in hosts]}
            | images,
            "network": {"hosts": dict.fromkeys(NAMES, "127.0.0.1"), "ca_files": [str(ca)]}
            | dict(network),
        }

    def image(self, size=64, *, runs=False, **more):
        """The files of an image whose top layer no other has."""
        base = [{"program": self.program}] if runs else []
        return oci_files(*base, {"mark": os.urandom(size)}, **more)

    def push(self, files=None):
        """Returns a new repository, whose tag `latest` is that image."""
        repository = f"apps/{secrets.token_hex(4)}"
        self.registry.push(f"{repository}:latest", files or self.image())
        return repository

    def archive(self, directory, files=None):
        path = directory / secrets.token_hex(4)
        path.write_bytes(tar_of(files or self.image()))
        return path


@pytest.fixture(scope="session")
def site(root):
    directory = root.directory()
    build = ["gcc", "-static", "-s", "-x", "c", "-o", directory / "program", "-"]
    subprocess.run(build, input=PROGRAM.encode(), check=True)
    pki, program = Pki(directory, [*NAMES, "localhost"]), (directory / "program").read_bytes()
    with Registry(directory, pki) as registry, Front(registry, pki) as front:
        yield Site(pki, registry, front, program, free_port())


@pytest.fixture(scope="module")
def puller(root, site):
    with Node(root, site.config(root, max_size="8Mi")) as node:
        yield node


@contextlib.contextmanager
def configured(node, section, **changes):
    before = json.loads(node.config.read_text())[section]
    row = node.reconfigure(**{section: before | changes})
    assert row["event"].endswith("config.update"), row
    try:
        yield row
    finally:
        node.reconfigure(**{section: before})


def config_digest(files):
    manifest = json.loads(files["index.json"])["manifests"][0]["digest"]
    return json.loads(files[f"blobs/{manifest.replace(':', '/')}"])["config"]["digest"]


def names(client):
    return [each.name for each in client.images()]


def downloads(node):
    return [*node.volume.glob("cache/pulls/*")]


def stored_files(node):
    """All on the volume that a pull could leave."""
    own = ("audit", "configs", "intents", "results", "requests", "agents", "uids", "locks")
    own += ("usage",)
    found = (each for each in node.volume.rglob("*") if each.is_file())
    return {each for each in found if each.relative_to(node.volume).parts[0] not in own}


def until_no_pull_is_left(node):
    eventually(lambda: not downloads(node) and not node.processes_named("skopeo"))
