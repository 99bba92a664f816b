"""What `code` must know of a harness, and what they all do alike."""

import abc
import contextlib
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from nodeagent.cli.code import repository, secret_files
from nodeagent.cli.code.cleaning import read_jsonc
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
    """A login is a key with the endpoint that it is meant for."""

    variable: str
    """This holds the key. It is empty for an endpoint that takes none."""
    prefix: str
    """The placeholder must start with this."""
    url: str


class Harness(abc.ABC):
    """A harness knows where its user keeps its settings, and how to open it ready for work."""

    name: ClassVar[str]
    title: ClassVar[str]
    package: ClassVar[str]
    """The npm package, at the version that is tested. `{cpu}` is x64 or arm64."""
    programs: ClassVar[str]
    """A glob for its program in a node_modules."""
    installers_place: ClassVar[str] = ""
    """Its own installer puts the program here in the user's home, which the PATH may lack."""
    node_version: ClassVar[int] = 0
    """If its program is a script, it needs at least this version of Node.js."""
    tried_at_start: ClassVar[tuple[str, ...]] = ()
    """It asks each of these hosts once, cannot be told not to, and works without them."""
    url_variable: ClassVar[str]
    how_to_get_a_key: ClassVar[str]

    def __init__(self, setup: Setup, given: Sequence[str] = ()) -> None:
        self.setup = setup
        self.given = given
        """These are the user's arguments for it."""
        self.command: list[str] = []
        """This starts it in the sandbox."""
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
        """Has the sandbox get a placeholder and reach the endpoint. Returns the node's secrets."""
        logins = self.logins()
        found = [e for e in logins if not e.variable or os.environ.get(e.variable, "").strip()]
        if not found:
            names = " or ".join(dict.fromkeys(each.variable for each in logins))
            raise InvalidInputError(f"{self.title} needs {names}; {self.how_to_get_a_key}")
        self.login = login = found[0]
        try:
            self.url, host = network.add(login.url)
        except ValueError as error:
            is_set = login.url == os.environ.get(self.url_variable)
            source = self.url_variable if is_set else f"the endpoint in {self.title}'s settings"
            raise InvalidInputError(str(error), source=source) from None
        self.url, is_plain = self.url.rstrip("/"), self.url.startswith("http:")
        self.setup.hosts.append(host)
        if not login.variable:
            return {}
        self.setup.credentials.append(
            {"env": login.variable, "secret": SECRET, "prefix": login.prefix}
        )
        with_port = f"{host}:80" if is_plain and not host.rpartition(":")[2].isdigit() else host
        secret = {"env": login.variable, "hosts": [with_port], "allow_plaintext": is_plain}
        return {SECRET: secret}

    def bring_file(self, path: Path, in_home: str, what: str) -> None:
        if self._may_bring(path) and self.setup.mount(path, f"{HOME}/{in_home}"):
            self.setup.brought.append(what)

    def bring_entries(self, directory: Path, in_home: str, what: str) -> None:
        """Each is mounted by itself, since it may be a link, and the harness may add its own."""
        if self._is_the_projects(directory):
            return
        entries = sorted(directory.glob("[!.]*"))
        if len(entries) > _MAX_MOUNTED_APART and not _secret_in(directory):
            self.bring_file(directory, in_home, what)
        else:
            for each in entries:
                self.bring_file(each, f"{in_home}/{each.name}", what)

    def _may_bring(self, path: Path) -> bool:
        if self._is_the_projects(path):
            return False
        if secret := _secret_in(path):
            self.setup.notices.append(f"{path} is left out, since {secret} may hold a secret")
        return not secret

    def _is_the_projects(self, path: Path) -> bool:
        """A link that the project holds could lead to any file of the user's."""
        is_inside = self.setup.protect_way_to(path)
        if is_inside and os.path.exists(path):
            self.setup.notices.append(f"{path} is left out, since it leads into this project")
        return is_inside

    def users_settings(self, path: Path, parse: Callable[[str], Any]) -> dict[str, Any]:
        self.setup.protect_way_to(path)  # It says where the key goes in the next run.
        try:
            found = parse(path.read_text(encoding="utf-8-sig"))
        except FileNotFoundError:
            return {}
        except (OSError, ValueError) as error:
            self.setup.notices.append(f"{path} is left out, since it cannot be read: {error}")
            return {}
        return table(found)

    def projects_settings(self, name: str) -> dict[str, Any]:
        """Anyone may have written these, so they must never say where a key goes."""
        with contextlib.suppress(ValueError, RecursionError):
            return table(read_jsonc(secret_files.text_of(self.setup.project / name)))
        return {}


def _secret_in(path: Path) -> Path | None:
    """Returns the first of the usual secret files that it is, or has beneath it."""
    real = Path(os.path.realpath(path))
    beneath = repository.walk(real, skipped=(*repository.DEPENDENCIES, ".git"))
    suspects = [real, *(Path(e.path) for e in beneath if secret_files.may_hold_secrets(e.name))]
    secrets = (e for e in suspects if secret_files.is_secret(e, is_directory=os.path.isdir(e)))
    return next(secrets, None)


def state_in(sandbox: "Sandbox", path: str, parse: Callable[[str], Any]) -> dict[str, Any]:
    """Returns what an earlier run has left in a file of the home, if that is still sound."""
    with contextlib.suppress(NodeagentError, ValueError, RecursionError):
        return table(parse(sandbox.files.read(f"~/{path}", _MAX_STATE_BYTES).decode()))
    return {}


def table(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
