"""What `code` must know of a harness, and what they all do alike."""

import abc
import contextlib
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from nodeagent.cli.code.network import Network
from nodeagent.cli.code.setup import Json, Setup
from nodeagent.model.errors import InvalidInputError, NodeagentError
from nodeagent.model.plan import HOME

if TYPE_CHECKING:
    from nodeagent.client.blocking import Sandbox

SECRET = "code-model"
_MAX_MOUNTED_APART = 40
_MAX_STATE_BYTES = 16 << 20


class Login(NamedTuple):
    """A login is a variable that may hold the user's key, and how its placeholder must start."""

    variable: str
    prefix: str
    default_url: str


class Harness(abc.ABC):
    """A harness knows where its user keeps its settings, and how to open it ready for work."""

    name: ClassVar[str]
    title: ClassVar[str]
    package: ClassVar[str]
    """The npm package, at the version that is tested."""
    programs: ClassVar[str]
    """A glob for its program in a node_modules. `{cpu}` is x64 or arm64."""
    tried_at_start: ClassVar[tuple[str, ...]] = ()
    """It asks each of these hosts once, cannot be told not to, and works without them."""
    url_variable: ClassVar[str]
    how_to_get_a_key: ClassVar[str]

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.login: Login
        self.url = ""
        """The model's endpoint, as the sandbox writes it."""

    @abc.abstractmethod
    def logins(self) -> Sequence[Login]:
        """Returns them in the order in which the harness itself prefers them."""

    @abc.abstractmethod
    def bring_settings(self) -> None:
        """Adds the user's instructions, skills and MCP servers."""

    @abc.abstractmethod
    def seed(self, sandbox: "Sandbox") -> None:
        """Writes to the home what the harness would otherwise ask before it starts."""

    @abc.abstractmethod
    def arguments(self, sandbox: "Sandbox", given: Sequence[str], *, resumes: bool) -> list[str]:
        """Returns what follows the program. With `resumes`, that opens the last conversation."""

    def directory_of(self, program: Path) -> Path:
        """Returns what must be mounted for the program to run."""
        return program

    def bring_key(self, network: Network) -> Json:
        """Has the sandbox get a placeholder and reach the endpoint. Returns the node's secret."""
        if not (
            found := [each for each in self.logins() if os.environ.get(each.variable, "").strip()]
        ):
            names = " or ".join(each.variable for each in self.logins())
            raise InvalidInputError(f"{self.title} needs {names}; {self.how_to_get_a_key}")
        self.login = login = found[0]
        try:
            self.url, host = network.add(os.environ.get(self.url_variable) or login.default_url)
        except ValueError as error:
            raise InvalidInputError(str(error), source=self.url_variable) from None
        self.url, is_plain = self.url.rstrip("/"), self.url.startswith("http:")
        self.setup.hosts.append(host)
        self.setup.credentials.append(
            {"env": login.variable, "secret": SECRET, "prefix": login.prefix}
        )
        with_port = f"{host}:80" if is_plain and not host.rpartition(":")[2].isdigit() else host
        return {"env": login.variable, "hosts": [with_port], "allow_plaintext": is_plain}

    def bring_file(self, path: Path, in_home: str, what: str) -> None:
        if self.setup.mount(path, f"{HOME}/{in_home}"):
            self.setup.brought.append(what)

    def bring_entries(self, directory: Path, in_home: str, what: str) -> None:
        """Each is mounted by itself, since it may be a link, and the harness may add its own."""
        entries = sorted(directory.glob("[!.]*"))
        if len(entries) > _MAX_MOUNTED_APART:
            self.bring_file(directory, in_home, what)
        else:
            for each in entries:
                self.bring_file(each, f"{in_home}/{each.name}", what)

    def users_settings(self, path: Path, parse: Callable[[str], Any]) -> dict[str, Any]:
        try:
            found = parse(path.read_text(encoding="utf-8-sig"))
        except FileNotFoundError:
            return {}
        except (OSError, ValueError) as error:
            self.setup.notices.append(f"{path} is left out, since it cannot be read: {error}")
            return {}
        return table(found)


def state_in(sandbox: "Sandbox", path: str, parse: Callable[[str], Any]) -> dict[str, Any]:
    """Returns what an earlier run has left in a file of the home, if that is still sound."""
    with contextlib.suppress(NodeagentError, ValueError, RecursionError):
        return table(parse(sandbox.files.read(f"~/{path}", _MAX_STATE_BYTES).decode()))
    return {}


def table(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
