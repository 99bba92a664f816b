"""Finds a node, or starts a private one. It loads no gRPC, so a node can start while that does."""

import contextlib
import json
import os
import secrets
import socket
import subprocess
import sys
from dataclasses import dataclass

from nodeagent.model import locations
from nodeagent.model.config import ApiAddress, load_config
from nodeagent.model.decode import decode
from nodeagent.model.errors import RefusedError, UnavailableError, error_class

Path = str | os.PathLike[str]

_SHUTDOWN_SECONDS = 60


class PrivateNode:
    """`nodeagent serve` as a child, which ends with its input, and so if this process dies."""

    def __init__(self, config: Path | None) -> None:
        path = f"unix:{locations.claim_runtime_dir()}/private-{secrets.token_hex(4)}.sock"
        self.address = decode(ApiAddress, path)
        # -P: the working directory may be a workspace, and must not be searched for modules.
        command = [sys.executable, "-P", "-m", "nodeagent", "--address", self.address]
        if config:
            command += ["--config", os.fspath(config)]
        self._process = subprocess.Popen(
            [*command, "serve", "--private"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,  # Ctrl-C is for the sandbox's command.
        )

    def wait_until_ready(self) -> None:
        assert self._process.stdout
        greeting = self._process.stdout.readline()
        if not greeting:
            raise UnavailableError("the private node ended as it started")
        if failure := json.loads(greeting):
            raise error_class(failure.pop("reason"))(**failure)

    def close(self) -> None:
        """Returns once its sandboxes are stopped and cleaned up."""
        self._process.terminate()  # Its input may be held open by a fork of this process.
        try:
            self._process.communicate(timeout=_SHUTDOWN_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()


@dataclass
class FoundNode:
    address: ApiAddress
    private: PrivateNode | None = None
    expected_config: str = ""
    """For a node that merely has the default socket, where the caller gave a config."""

    def require_config(self, running_with: str) -> None:
        if running_with != self.expected_config:
            raise RefusedError(
                f"the node at {self.address} runs with {running_with or 'no config'}, not "
                f"{self.expected_config}; stop it, or give this config a `listen` of its own"
            )

    def wait_until_ready(self) -> None:
        try:
            if self.private:
                self.private.wait_until_ready()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        if self.private:
            self.private.close()
            self.private = None


def find_node(address: str | None, config: Path | None, *, may_start: bool) -> FoundNode:
    """The given address; else the configured or default socket; else a private node."""
    config = config or os.environ.get("NODEAGENT_CONFIG")
    listen = load_config(config).listen
    if address := address or os.environ.get("NODEAGENT_ADDRESS"):
        given = decode(ApiAddress, address, field="address", base=os.getcwd())
        if problem := _why_silent(given):
            raise UnavailableError(f"no node answers at {given}: {problem}")
        return FoundNode(given)
    candidates = listen or (locations.default_address(),)
    for candidate in candidates:
        if not _why_silent(candidate):
            expected = os.path.realpath(config) if config and not listen else ""
            return FoundNode(candidate, expected_config=expected)
    if not may_start:
        raise UnavailableError(
            f"no node answers at {candidates[0]}, and this needs one that stays; "
            "start it with `nodeagent serve`, or give --address"
        )
    private = PrivateNode(config)
    return FoundNode(private.address, private)


def _why_silent(address: ApiAddress) -> str | None:
    try:
        with socket.socket(socket.AF_UNIX) as probe:
            probe.settimeout(5)
            with contextlib.suppress(BlockingIOError):  # Busy, but there.
                probe.connect(address.path)
    except OSError as error:
        return error.strerror or "timed out"
    return None
