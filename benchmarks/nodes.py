"""A node under measurement: `nodeagent serve`, with its audit trail on a real disk."""

import contextlib
import json
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from nodeagent import Client

NODEAGENT = Path(sys.executable).with_name("nodeagent")
NO_POOL = {"pool": {"size": 0}}


@dataclass
class Served:
    client: Client
    address: str
    supervisor: psutil.Process

    @property
    def family(self):
        return [self.supervisor, *self.supervisor.children(recursive=True)]

    @property
    def proxy(self):
        launcher = self.supervisor.children()[0].children()[0]
        for child in launcher.children():
            with contextlib.suppress(psutil.Error):
                if "nodeagent.proxy" in child.cmdline():
                    return child
        raise LookupError("the node has no proxy")


@contextlib.contextmanager
def running(command, is_ready, **options):
    """A server, for the length of the block."""
    with subprocess.Popen([*map(str, command)], stdin=subprocess.DEVNULL, **options) as process:
        try:
            while not is_ready():
                if process.poll() is not None:
                    raise RuntimeError(f"{command[0]} ended as it started")
                time.sleep(0.02)
            yield psutil.Process(process.pid)
        finally:
            process.terminate()


@contextlib.contextmanager
def served(directory, on_tcp=None, **config):
    home = Path(tempfile.mkdtemp(dir=directory))
    path, address, log = home / "config.json", f"unix:{home}/api.sock", home / "log"
    own = {
        "listen": [address, *filter(None, [on_tcp])],
        "drain": "1ms",
        "state_dir": "state",
        "overcommit": 1000,
    }
    path.write_text(json.dumps(own | config))
    command = [NODEAGENT, "--config", path, "serve"]
    with (
        log.open("w") as errors,
        running(command, lambda: "listening on" in log.read_text(), stderr=errors) as supervisor,
        Client(address) as client,
    ):
        yield Served(client, address, supervisor)
