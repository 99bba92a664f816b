"""A real `nodeagent serve`, and ways to look at it from the host."""

import contextlib
import glob
import itertools
import json
import os
import socket
import time
import urllib.request
from datetime import UTC, datetime
from pathlib import Path

import psutil
from prometheus_client.parser import text_string_to_metric_families

from nodeagent import Client
from nodeagent.launcher import spares
from nodeagent.supervisor.cgroups.own import own_cgroup

PATIENCE = int(os.environ.get("PATIENCE", "100"))
"""Seconds. Only a failing test waits this long, and the guest is slow."""
SLOWNESS = int(os.environ.get("SLOWNESS", "1"))
"""Divides the rounds of a long loop, so that the emulated guest keeps CI short."""
POOL = {"pool": {"size": 2}}
"""For nodes that many tests share. The others have none, so that their processes can be counted."""
_PORTS_FOR_EACH = 1000
_FIRST_PORT = 21_000 + _PORTS_FOR_EACH * int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:])
_ports = itertools.cycle(range(_FIRST_PORT, _FIRST_PORT + _PORTS_FOR_EACH))


def eventually(check):
    deadline = time.monotonic() + PATIENCE
    while not (result := check()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result


def now():
    return datetime.now(UTC)


def free_port():
    """It lies below those that the kernel hands out, in a range that no other worker uses."""
    for port in itertools.islice(_ports, _PORTS_FOR_EACH):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError("every port of this worker is in use")


class Node:
    def __init__(self, account, config, before=(), env=None, socket=None, stdout=None):
        self.account = account
        self.directory = account.directory()
        self.socket = socket or self.directory / "api.sock"
        self.address = f"unix:{self.socket}"
        self.metrics_port = free_port()
        self.shared = account.directory()
        """What callers may mount."""
        config = {
            "listen": [self.address],
            "state_dir": str(self.directory / "state"),
            "metrics": f"127.0.0.1:{self.metrics_port}",
            "mounts": [{"path": str(self.shared), "writable": True}],
            "overcommit": 1000,
            "drain": "1ms",
            "pool": {"size": 0},
            **config,
        }
        self.volume = Path(config["state_dir"])
        self.config = account.file(self.directory / "config.json", config)
        self._stdout = stdout
        self._launch = {"before": before, "env": env}
        self.start()

    def start(self):
        with (self.directory / "log").open("w") as log:
            self.process = self.account.start(
                "--config",
                self.config,
                "serve",
                stdin=None,
                stdout=self._stdout or log,
                stderr=log,
                **self._launch,
            )
        eventually(lambda: "listening on" in self.log or self.process.poll() is not None)
        assert self.process.poll() is None, self.log
        self.client = Client(self.address)

    def close(self):
        self.client.close()
        if self.process.poll() is None:
            self.supervisor.terminate()
        self.process.wait(PATIENCE)
        assert "Traceback" not in self.log, self.log

    def reconfigure(self, **changes):
        """Replaces the file, and returns the audit row that tells how the node took it."""
        rows = self.client.audit(events=["config.update", "refuse"], since=now(), follow=True)
        config = json.loads(self.config.read_text()) | changes
        self.account.file(self.config.with_suffix(".new"), config).replace(self.config)
        with contextlib.closing(rows):
            return next(row for row in rows if row["actor"] == "config-file")

    def rows(self, *events, **filters):
        return [*self.client.audit(events=events, **filters)]

    def crash(self):
        """SIGKILL, and a new supervisor on the same volume."""
        self.process.kill()
        self.process.wait()
        self.client.close()
        assert "Traceback" not in self.log, self.log
        self.start()

    def restart(self):
        """A drain, and a new supervisor on the same volume."""
        self.close()
        self.start()

    def sibling(self, **config):
        """Another node on the same volume."""
        return Node(self.account, {"state_dir": str(self.volume), **config})

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    @property
    def log(self):
        return (self.directory / "log").read_text()

    @property
    def supervisor(self):
        started = psutil.Process(self.process.pid)
        return started.children()[0] if started.name() == "unshare" else started

    @property
    def launcher(self):
        return self.supervisor.children()[0].children()[0]

    @property
    def proxies(self):
        """Oldest first."""
        found = []
        for child in self.launcher.children():
            with contextlib.suppress(psutil.Error):
                if "nodeagent.proxy" in child.cmdline():
                    found.append((child.create_time(), child.pid, child))
        return [child for *_, child in sorted(found)]

    @property
    def proxy(self):
        return next(iter(self.proxies), None)

    def sandbox_processes(self, sandbox_id=""):
        proxies = self.proxies
        others = (each for each in self.launcher.children(recursive=True) if each not in proxies)
        return [each for each in others if not _is_spare(each) and _is_in(each, sandbox_id)]

    def inits(self, sandbox_id=""):
        """The init of each sandbox on bubblewrap, those in the pool included."""
        return [each for each in self.sandbox_processes(sandbox_id) if _name_of(each) == "init"]

    def processes_named(self, name):
        return [each for each in self.sandbox_processes() if _name_of(each) == name]

    def process_named(self, name):
        return eventually(lambda: self.processes_named(name))[0]

    def cgroups(self, sandbox_id="?" * 12):
        own = self.account.cgroup or own_cgroup()
        patterns = (f"nodeagent-*/{sandbox_id}", f"nodeagent-*/team-*/{sandbox_id}")
        return [Path(f) for d in own.directories for p in patterns for f in glob.glob(f"{d}/{p}")]

    def cli(self, *arguments, **options):
        return self.account.cli("--address", self.address, *arguments, **options)

    def sh(self, script, spec=None, **options):
        return self.client.run(["bash", "-c", script], spec, **options)

    def out(self, script, spec=None):
        """The output of a script that must succeed."""
        result = self.sh(script, spec)
        assert result.exit_code == 0, result
        return result.stdout.decode().strip()

    def python(self, program, spec=None, *arguments):
        result = self.client.run(["python3", "-c", program, *map(str, arguments)], spec)
        assert result.exit_code == 0, result.stderr.decode()
        return result.stdout.decode().strip()

    def stop_sandboxes(self):
        """Leaves a node that several tests share as the next one expects it."""
        for info in self.client.sandboxes():
            self.client.sandbox(info.id).stop(0)

    def workspace(self):
        return self.account.directory(f"{self.shared.name}/{os.urandom(4).hex()}")

    def metrics(self):
        """Each sample's value, by its name and the values of its labels."""
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"http://127.0.0.1:{self.metrics_port}/metrics") as reply:
            families = text_string_to_metric_families(reply.read().decode())
        samples = (sample for family in families for sample in family.samples)
        return {(each.name, *each.labels.values()): each.value for each in samples}


def _name_of(process):
    with contextlib.suppress(psutil.Error):
        return process.name()


def _is_spare(process):
    """A spare takes its name only a moment after the launcher has forked it."""
    try:
        if (name := process.name()) == spares.NAME:
            return True
        is_new = name.startswith("python") and time.time() - process.create_time() < 5
        return is_new and "nodeagent.launcher" in process.cmdline()
    except psutil.Error:
        return True


def _is_in(process, sandbox_id):
    with contextlib.suppress(OSError):
        return not sandbox_id or sandbox_id in Path(f"/proc/{process.pid}/cgroup").read_text()


def first_output(sandbox):
    """Waits until a launched command has said something, which is how it says that it is ready."""
    with contextlib.closing(sandbox.attach()) as events:
        return next(events).data


def output_of(sandbox):
    return b"".join(getattr(each, "data", b"") for each in sandbox.attach())


def status_of(text):
    return dict(line.split(":\t", 1) for line in text.splitlines() if ":\t" in line)
