"""Real work, from launch to exit, beside the same work with no sandbox and under plain runsc."""

import contextlib
import ctypes
import os
import subprocess
import sys
import tempfile

from benchmarks import peers, projects
from benchmarks.measuring import Row, checked, interleaved, milliseconds
from benchmarks.nodes import NO_POOL, served
from nodeagent.linux import syscalls

PLAIN_RUNSC = "runsc run"
_ROLLOUT = (
    "cd /repo; sed -i s/sorted/list/ store_0.py; python3 -m unittest 2>&1 | sed -n '$p'; git diff"
)


def work(directory, rounds):
    shown = directory / "shown"
    projects.c_sources(shown / "c")
    projects.python_project(shown / "python")
    config = {
        "mounts": [{"path": str(shown)}, {"path": sys.prefix}],
        "network": {"hosts": {"index.test": "127.0.0.1"}},
    }
    with projects.package_index(directory) as port, served(directory, **config, **NO_POOL) as node:
        spec = {
            "mounts": config["mounts"],
            "egress": [{"allow": f"index.test:{port}"}],
            "env": {"INDEX": "index.test"},
        }
        pip = f"{sys.executable} -m pip install -q --disable-pip-version-check --target site"
        scripts = {
            "pip install": f"{pip} -i http://$INDEX:{port} --trusted-host $INDEX setuptools",
            "compile": f"cp {shown}/c/* .; cc -O2 -g -o init *.c",
            "test run": f"cp {shown}/python/* .; {sys.executable} -m pytest -q",
        }
        for name, script in scripts.items():
            command, own = ["sh", "-ec", script], directory / name.replace(" ", "-")
            contenders = {
                "standard": _ours(node, command, spec),
                "outside": _outside(own / "outside", command),
                "untrusted": _ours(node, command, spec | {"tier": "untrusted"}),
                "runsc": _plain_runsc(own, command, [shown, sys.prefix]),
            }
            times = interleaved(contenders, rounds // 10, _seconds, pause=0.1, warm_up=1)
            ours, theirs = times["standard"], times["outside"]
            yield Row(f"{name} on bubblewrap", ours, "outside", theirs, 1.1, "s")
            ours, theirs = times["untrusted"], times["runsc"]
            yield Row(f"{name} on gVisor", ours, PLAIN_RUNSC, theirs, 1.15, "s")


def rollouts(directory, rounds):
    """Each has a fresh overlay on the image, with its upper layer on disk."""
    image, archive, command = directory / "image", directory / "image.tar", ["sh", "-ec", _ROLLOUT]
    projects.image(image, archive)
    root = directory / "root"
    run = peers.runsc_of(directory, command, _environment("/tmp"), root=root)

    def plain():
        with tempfile.TemporaryDirectory(dir=directory) as layer:
            os.mkdir(upper := f"{layer}/upper")
            os.mkdir(work := f"{layer}/work")
            options = f"lowerdir={image},upperdir={upper},workdir={work},volatile"
            with _mounted("overlay", root, options):
                _require_rolled_out(run())

    with served(directory, **NO_POOL) as node:
        node.client.import_image(archive, "repo")
        ours = _ours(node, command, {"image": "repo", "tier": "untrusted"})
        contenders = {"ours": lambda: _require_rolled_out(ours()), "runsc": plain}
        times = interleaved(contenders, rounds // 4, _seconds, warm_up=1)
    label = f"each of {len(times['ours'])} rollouts in an image on gVisor"
    yield Row(label, times["ours"], PLAIN_RUNSC, times["runsc"], 1.15, "s")


def _seconds(work):
    return milliseconds(work) / 1000


def _require_rolled_out(output):
    if b"FAILED (failures=1)" not in output or b"+    path.write_text" not in output:
        raise RuntimeError(f"not a whole rollout: {output}")


def _ours(node, command, spec):
    """Waits until nothing is left, as the peers do. Or our clean-up would slow their next turn."""

    def run():
        result = checked(node.client.run(command, spec))
        node.client.sandbox(result.id).wait()
        return result.stdout

    return run


def _outside(home, command):
    def run():
        with _mounted("tmpfs", home):
            env = _environment(home) | {"TMPDIR": str(home)}
            subprocess.run(command, cwd=home, env=env, stdout=subprocess.PIPE, check=True)

    return run


def _plain_runsc(directory, command, shown):
    home = directory / "home"
    binds = dict.fromkeys(["/usr", "/etc/alternatives", "/etc/ld.so.cache", *shown], "ro")
    run = peers.runsc_of(directory, command, _environment(home), home, binds | {home: "rw"})

    def in_fresh_home():
        with _mounted("tmpfs", home):
            run()

    return in_fresh_home


def _environment(home):
    return {"PATH": "/usr/bin", "HOME": str(home), "LANG": "C.UTF-8", "INDEX": "127.0.0.1"}


@contextlib.contextmanager
def _mounted(kind, at, options=""):
    """By system calls, so that the peer is not charged for starting `mount`."""
    at.mkdir(parents=True, exist_ok=True)
    syscalls.mount(kind, str(at), 0, options)
    try:
        yield
    finally:
        if ctypes.CDLL(None).umount(bytes(at)):
            raise RuntimeError(f"cannot unmount {at}")
