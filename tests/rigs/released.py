"""The released code, from git, and nodes on one volume that can each run it or this checkout."""

import compileall
import contextlib
import functools
import json
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from nodeagent import Client
from tests.rigs.needs import cannot_run
from tests.rigs.nodes import PATIENCE, SLOWNESS, Node, eventually

RELEASED = "3a2c98f"


@functools.cache
def released_env(account):
    """Returns the environment in which Python imports the released `nodeagent`."""
    top = account.directory()
    command = ["git", "-C", Path(__file__).parents[2], "archive", RELEASED]
    packed = subprocess.run(
        [*command, "nodeagent", "bwrap-profiles"], capture_output=True, check=False
    )
    if packed.returncode:
        cannot_run(f"this needs the repository's history, with the commit {RELEASED}")
    subprocess.run(["tar", "-x", "-C", top], input=packed.stdout, check=True)
    compileall.compile_dir(top, quiet=1)
    return {"PYTHONPATH": str(top)}


class Host(NamedTuple):
    """A host is where a node runs: its path to the volume, and the command that takes it there."""

    volume: Path
    before: tuple = ()


class Fleet:
    """A fleet has a node on each host. All begin with the released code."""

    def __init__(self, account, hosts, new_config):
        """`new_config` has keys that the released code refuses."""
        self.account = account
        self.nodes = {}
        self._hosts = {f"node-{n}": each for n, each in enumerate(hosts)}
        self._own = {name: account.directory() for name in self._hosts}
        self._new_config = new_config
        self.addresses = [f"unix:{each}/api.sock" for each in self._own.values()]

    def __enter__(self):
        with contextlib.ExitStack() as if_it_fails:
            if_it_fails.push(self)
            for name in self._hosts:
                self.start(name, is_released=True)
            if_it_fails.pop_all()
        return self

    def __exit__(self, *_):
        with contextlib.ExitStack() as stack:
            for node in self.nodes.values():
                stack.push(node)

    def client(self):
        return Client(self.addresses, reconnect=PATIENCE)

    def start(self, name, *, is_released):
        host, own = self._hosts[name], self._own[name]
        config = {"state_dir": str(host.volume), "drain": "10m"}
        config["volume"] = {"shared": True, "lease": "1h"}
        env = {"NODEAGENT_NODE_NAME": name}
        if is_released:
            env |= released_env(self.account)
        else:
            config |= {"cache_dir": str(own / "cache")} | self._new_config
        node = self.nodes[name] = Node(self.account, config, host.before, env, own / "api.sock")
        node.is_released = is_released
        return node

    def replace(self, name):
        """Gives the node the other version, in the way that docs/operations.md describes."""
        node = self.nodes[name]
        if node.is_released:
            placeholder = node.client.launch()
            node.reconfigure(ceilings={"sandboxes": 1})
            eventually(lambda: [each.id for each in node.client.sandboxes()] == [placeholder.id])
        node.supervisor.terminate()
        node.process.wait(PATIENCE)
        return self._start_other(name)

    def replace_after_crash(self, name):
        self.nodes[name].process.kill()
        self.nodes[name].process.wait()
        return self._start_other(name)

    def _start_other(self, name):
        (node := self.nodes.pop(name)).close()
        return self.start(name, is_released=not node.is_released)


class Caller:
    """A caller runs steady_caller.py with one version's client, for as long as the block lasts."""

    def __init__(self, fleet, name, *, is_released):
        self._notes = fleet.account.directory() / "notes"
        self._env = {"SLOWNESS": str(SLOWNESS)} | (
            released_env(fleet.account) if is_released else {}
        )
        self._start = functools.partial(fleet.account.start, name, *fleet.addresses)

    def __enter__(self):
        script = Path(__file__).with_name("steady_caller.py")
        with self._notes.open("w") as notes:
            self._process = self._start(
                before=[sys.executable, "-P"], program=script, env=self._env, stdout=notes
            )
        return self

    def __exit__(self, *_):
        try:
            _, complaint = self._process.communicate(timeout=PATIENCE)
        finally:
            self._process.kill()
        assert self._process.returncode == 0, complaint

    def notes(self):
        """Returns what has come of each of its requests so far."""
        assert not self._process.poll(), self._process.stderr.read()
        return [*map(json.loads, self._notes.read_text().split("\n")[:-1])]
