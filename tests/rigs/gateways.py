"""A real `nodeagent gateway` in front of a node. It runs as whoever runs the node."""

import secrets
import socket

import httpx

from tests.rigs.accounts import NODEAGENT
from tests.rigs.nodes import PATIENCE, eventually, free_port


class Gateway:
    def __init__(self, node, specs, templates=None, program=NODEAGENT, flags=(), **config):
        """`specs` has the spec of each key, by its agent. `keys` then has each key's text."""
        self.node = node
        self._program, self._flags = program, flags or ("--address", node.address)
        self.directory = directory = node.account.directory()
        self.port = free_port()
        self.url = f"http{'s' * ('tls' in config)}://127.0.0.1:{self.port}"
        self.keys = {agent: f"e2b_{secrets.token_hex(20)}" for agent in specs}

        def saved(name, content):
            return node.account.file(directory / name, content).name

        keys = [
            {
                "agent": agent,
                "file": saved(f"{agent}.key", self.keys[agent] + "\n"),
                "spec": saved(f"{agent}.json", spec),
            }
            for agent, spec in specs.items()
        ]
        files = {name: saved(f"{name}.spec", spec) for name, spec in (templates or {}).items()}
        config = {"listen": f"127.0.0.1:{self.port}", "keys": keys, "templates": files, **config}
        self.config = directory / saved("gateway.json", config)
        self.start()

    def start(self):
        arguments = *self._flags, "gateway", "-f", self.config
        with (self.directory / "log").open("w") as log:
            self.process = self.node.account.start(
                *arguments, program=self._program, stdin=None, stdout=log, stderr=log
            )
        eventually(lambda: "listening on" in self.log or self.process.poll() is not None)
        assert self.process.poll() is None, self.log

    def kill(self):
        self.process.kill()
        self.process.wait()
        self._check_log()

    def crash(self):
        """SIGKILL, and a new gateway on the same port."""
        self.kill()
        self.start()

    def close(self):
        self.process.terminate()
        assert self.process.wait(PATIENCE) == 0, self.log
        self._check_log()

    def _check_log(self):
        assert "Traceback" not in self.log, self.log
        assert not any(key in self.log for key in self.keys.values())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    @property
    def log(self):
        return (self.directory / "log").read_text()

    def request(self, method, path, **options):
        with httpx.Client(trust_env=False, verify=False, timeout=PATIENCE) as client:
            return client.request(method, self.url + path, **options)

    def connect(self, sent=b""):
        """A bare connection, for a client that stalls or vanishes."""
        connection = socket.create_connection(("127.0.0.1", self.port), PATIENCE)
        connection.sendall(sent)
        return connection
