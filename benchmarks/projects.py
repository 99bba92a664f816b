"""What the benchmarks of real work work on: an index of packages, C sources, tests and an image."""

import contextlib
import functools
import http.server
import re
import shutil
import subprocess
import sysconfig
import threading
from pathlib import Path

import nodeagent
from tests.rigs.images import oci_files, tar_of

_MODULES = 20
_MODULE = """
import json

def save(path, records):
    path.write_text(json.dumps(sorted(records)))

def load(path):
    return json.loads(path.read_text())
"""
_TESTS = """
import pathlib, subprocess, tempfile, unittest
import {module} as store

class Test(unittest.TestCase):
    def test_records_come_back_sorted(self):
        with tempfile.TemporaryDirectory() as directory:
            path = pathlib.Path(directory, "records")
            store.save(path, range(999, -1, -1))
            self.assertEqual(store.load(path), list(range(1000)))

    def test_no_records(self):
        with tempfile.NamedTemporaryFile() as file:
            store.save(pathlib.Path(file.name), [])
            self.assertEqual(subprocess.check_output(["cat", file.name]), b"[]")
"""


class _Quiet(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@contextlib.contextmanager
def package_index(directory):
    """Serves Debian's wheel of setuptools on loopback, and gives the port."""
    (project := directory / "index/setuptools").mkdir(parents=True)
    shutil.copy(max(Path("/usr/share/python-wheels").glob("setuptools-*.whl")), project)
    handler = functools.partial(_Quiet, directory=project.parent)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()


def c_sources(directory):
    """Those of nodeagent's own init."""
    directory.mkdir(parents=True)
    for source in Path(nodeagent.__file__).with_name("init").glob("*.[ch]"):
        shutil.copy(source, directory)


def python_project(directory, modules=_MODULES):
    directory.mkdir(parents=True)
    for module in map("store_{}".format, range(modules)):
        (directory / f"{module}.py").write_text(_MODULE)
        (directory / f"test_{module}.py").write_text(_TESTS.format(module=module))


def image(root, archive):
    """Lays out the machine's Python and git, with a repository at /repo, and archives that."""
    library = sysconfig.get_path("stdlib")
    shutil.copytree(library, f"{root}{library}", ignore=shutil.ignore_patterns("test", "config-*"))
    programs = [f"/usr/bin/{name}" for name in ("sh", "cat", "sed", "git", "python3")]
    linked = subprocess.check_output(["ldd", *programs, *Path(library).rglob("*.so")], text=True)
    for path in {*programs, *re.findall(r"(/\S+) \(0x", linked)}:
        Path(f"{root}{path}").parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, f"{root}{path}")
    python_project(root / "repo", 5)
    commit = "git init -q; git add .; git -c user.name=a -c user.email=a@example.com commit -qm a"
    subprocess.run(["sh", "-ec", commit], cwd=root / "repo", check=True)
    layer = subprocess.check_output(["tar", "--create", "--directory", root, "."])
    archive.write_bytes(tar_of(oci_files(layer)))
