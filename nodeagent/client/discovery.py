"""Finds a node, or starts a private one.

This module does not load gRPC, so the command line can load that while a private node starts.
"""

import contextlib
import glob
import importlib.util
import json
import os
import socket
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import IO, Protocol

from nodeagent.client.tls import Tls
from nodeagent.model import locations
from nodeagent.model.config import ApiAddress, load_config
from nodeagent.model.decode import decode
from nodeagent.model.errors import InvalidInputError, RefusedError, UnavailableError, error_class

Path = str | os.PathLike[str]

HOW_TO_INSTALL_A_NODE = (
    "only the client is installed here; to run a node, install the whole of nodeagent on Linux, "
    "with `pip install .` at the top of its source"
)

ADDITIONS_VARIABLE = "NODEAGENT_PRIVATE_CONFIG"

_SHUTDOWN_SECONDS = 60
_PRIVATE_SOCKETS = "private-*.sock"


def can_run_a_node() -> bool:
    """Says whether the supervisor is installed, which it is not with the client alone."""
    found = importlib.util.find_spec("nodeagent.supervisor")
    return bool(found and found.origin)  # An uninstall may leave a folder with no code in it.


class NodeProcess(Protocol):
    """This is as much of `subprocess.Popen` as a private node needs."""

    @property
    def stdout(self) -> IO[bytes] | None: ...

    def terminate(self) -> None: ...

    def kill(self) -> None: ...

    def wait(self) -> object: ...

    def communicate(self, *, timeout: float | None = None) -> object: ...


Start = Callable[[list[str], dict[str, str]], NodeProcess]
"""Starts a command with further variables, and with pipes as its input and output."""


def execute(command: list[str], variables: dict[str, str]) -> NodeProcess:
    return subprocess.Popen(
        command,
        env=os.environ | variables,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,  # Ctrl-C is for the sandbox's command.
    )


class PrivateNode:
    """A private node is a child `nodeagent serve` that ends when its input does.

    This process holds that input open, so the node also ends if this process dies.
    """

    def __init__(
        self,
        config: Path | None,
        additions: Mapping[str, object] | None = None,
        start: Start = execute,
    ) -> None:
        """`additions` are keys of a config, which the node merges into the file's."""
        name = _PRIVATE_SOCKETS.replace("*", os.urandom(4).hex())
        path = f"unix:{locations.claim_runtime_dir()}/{name}"
        self.address = decode(ApiAddress, path)
        # -P: the working directory may be a workspace, and must not be searched for modules.
        command = [sys.executable, "-P", "-m", "nodeagent", "--address", self.address]
        if config:
            command += ["--config", os.fspath(config)]
        variables = {ADDITIONS_VARIABLE: json.dumps(additions or {})}
        self._process = start([*command, "serve", "--private"], variables)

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
    """This tells a client where to connect, and holds the private node if one was started."""

    addresses: tuple[ApiAddress, ...]
    """Several addresses, or one host name, may stand for many nodes."""
    private: PrivateNode | None = None
    tls: Tls | None = None
    expected_config: str = ""
    """The config that the caller gave, if the node was found only by its default socket."""

    def require_config(self, running_with: str) -> None:
        if (running_with and os.path.realpath(running_with)) != self.expected_config:
            raise RefusedError(
                f"the node at {self.addresses[0]} runs with {running_with or 'no config'}, not "
                f"{self.expected_config}; stop it, or give this config a `listen` of its own"
            )

    def wait_until_ready(self) -> None:
        if self.private:
            self.private.wait_until_ready()

    def close(self) -> None:
        if private := self.private:
            self.private = None
            private.close()


def find_node(
    address: str | Sequence[str] | None,
    config: Path | None,
    tls: Tls | None = None,
    *,
    may_start: bool,
    may_join: bool = False,
    start: Start = execute,
) -> FoundNode:
    """Tries the given address, then the configured or default socket, then a private node.

    With `may_join`, the private nodes that the user's other commands have started count too.
    """
    config = config or os.environ.get("NODEAGENT_CONFIG")
    listen = load_config(config).listen
    if address := address or os.environ.get("NODEAGENT_ADDRESS"):
        return _given(address, tls)
    if sys.platform != "linux":
        raise UnavailableError(
            "a node runs only on Linux; give the address of one with --address or NODEAGENT_ADDRESS"
        )
    candidates = [each for each in listen if each.is_unix] or [locations.default_address()]
    others = _running_private_nodes() if may_join else ()
    for candidate in candidates:
        if not _why_silent(candidate):
            expected = os.path.realpath(config) if config and candidate not in listen else ""
            return FoundNode((candidate, *others), expected_config=expected)
    if others:
        return FoundNode(others)
    if not can_run_a_node():
        raise UnavailableError(
            f"no node answers at {candidates[0]}; give the address of one with --address or "
            f"NODEAGENT_ADDRESS, since {HOW_TO_INSTALL_A_NODE}"
        )
    if not may_start:
        raise UnavailableError(
            f"no node answers at {candidates[0]}, and this needs one that stays; "
            "start it with `nodeagent serve`, or give --address"
        )
    private = PrivateNode(config, start=start)
    return FoundNode((private.address,), private)


def _running_private_nodes() -> tuple[ApiAddress, ...]:
    directory = os.path.dirname(locations.default_address().path)  # That checks its owner.
    names = sorted(glob.glob(_PRIVATE_SOCKETS, root_dir=directory))
    addresses = (ApiAddress(f"unix:{directory}/{name}") for name in names)
    return (*(each for each in addresses if not _why_silent(each)),)


def _given(address: str | Sequence[str], tls: Tls | None) -> FoundNode:
    if isinstance(address, str):
        address = (
            [address]
            if address.count("unix:") == 1 and address.startswith("unix:")
            else address.split(",")
        )
    given = [
        decode(ApiAddress, each.strip(), field="address", base=os.getcwd()) for each in address
    ]
    on_tcp = [each for each in given if not each.is_unix]
    if on_tcp and not (tls := tls or Tls.from_settings()):
        problem = f"{on_tcp[0]} needs a client certificate; give --tls-cert, --tls-key and --tls-ca"
        raise InvalidInputError(problem, field="address")
    if len(given) == 1 and not on_tcp and (why := _why_silent(given[0])):
        raise UnavailableError(f"no node answers at {given[0]}: {why}")
    return FoundNode(tuple(dict.fromkeys(given)), tls=tls)


def _why_silent(address: ApiAddress) -> str | None:
    if sys.platform == "win32":
        return "Windows cannot use a Unix socket; give HOST:PORT"
    try:
        with socket.socket(socket.AF_UNIX) as probe:
            probe.settimeout(5)
            with contextlib.suppress(BlockingIOError):  # Busy, but there.
                probe.connect(address.path)
    except OSError as error:
        return error.strerror or "timed out"
    return None
