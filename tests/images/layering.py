"""Small images that can run, and a node whose unpackers can be counted and held back."""

import functools
import os
import shutil
import sys
from pathlib import Path

from tests.rigs.images import digest_of, oci_files, take_in, tar_of
from tests.rigs.needs import need_program
from tests.rigs.nodes import Node, eventually

_SERVE = """#!{python}
import asyncio, pathlib, sys
import nodeagent.__main__
from nodeagent.supervisor.images.unpacker_link import Unpackers

gate = pathlib.Path({gate!r})

def note(*words):
    with gate.with_suffix(".log").open("a") as log:
        print(*words, file=log)

async def run(self, storage, job, *args, grant=None, real=Unpackers.run, **options):
    async def grant_when_open(needs):
        granted = await grant(needs)
        if needs > 4096 and gate.read_text() == job[1]:
            note("held", job[1])
            while gate.read_text() == job[1]:
                await asyncio.sleep(0.01)
        return needs if gate.read_text() == job[1] else granted

    note(*job)
    return await real(self, storage, job, *args, grant=grant_when_open, **options)

Unpackers.run = run
nodeagent.__main__.main()
"""


class WatchedNode(Node):
    def __init__(self, account, config, *more, **options):
        self._gate = account.file(account.directory() / "gate", "")
        self._jobs = account.file(self._gate.with_suffix(".log"), "")
        serve = _SERVE.format(python=sys.executable, gate=str(self._gate))
        self._program = account.file(self._gate.with_name("serve"), serve)
        self._program.chmod(0o700)
        super().__init__(account, config, *more, **options)

    def start(self):
        self._launch["program"] = self._program
        super().start()

    def hold(self, layer):
        """Its unpacker will wait after its first file, until None or another is held."""
        self._gate.write_text("" if layer is None else digest_of(layer))

    def count(self, job, layer):
        return self._jobs.read_text().count(f"{job} {digest_of(layer)}")

    def wait_until_held(self, layer, times=1):
        eventually(lambda: self.count("held", layer) >= times)


@functools.cache
def base():
    need_program("busybox")
    return tar_of({"busybox": Path(shutil.which("busybox")).read_bytes()})


def layer(name, size=10_000):
    """It holds /name, which says its name, and that many bytes that cannot be compressed."""
    return tar_of({"name": name.encode(), f"data/{name}": os.urandom(size)})


def stock(node, name, *layers, **options):
    """Imports an image of BusyBox and those layers."""
    return take_in(node, oci_files(base(), *layers, **{"compress": bytes} | options), name)


def said(node, image, *words, **options):
    """Runs a program of BusyBox, by default to print /name."""
    result = node.client.run(
        ["/busybox", *(words or ("cat", "/name"))], {"image": image}, **options
    )
    assert result.exit_code == 0, result
    return result.stdout.decode()
