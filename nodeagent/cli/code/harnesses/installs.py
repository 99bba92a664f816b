"""Finds the user's install of a harness, or makes one. Its program runs only in the sandbox."""

import platform
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

import click

from nodeagent.cli.code.harnesses.base import Harness
from nodeagent.cli.context import say
from nodeagent.model import locations
from nodeagent.model.errors import HostError, NotFoundError

if TYPE_CHECKING:
    from nodeagent.client.blocking import Sandbox

_CPU = "arm64" if platform.machine() == "aarch64" else "x64"
PLACE = "/opt/nodeagent-harness"
_VERSION_MANAGERS = ("mise", "volta-shim", "snap")
_NPM_FLAGS = (
    "--ignore-scripts",
    "--no-audit",
    "--no-fund",
    "--no-package-lock",
    "--loglevel=error",
)


def bring(harness: Harness, *, install: bool, has_image: bool) -> list[str]:
    """Mounts the harness, and returns the command that starts it in the sandbox.

    With `install`, that is the tested version, even if the user has another.
    """
    own = Path(locations.data_dir(), "harnesses", _package(harness).rpartition("/")[2])
    program = (None if install else _users(harness)) or _in(own / "node_modules", harness)
    if not program:
        if not (install or _is_wanted(harness, own)):
            fix = f"give --install to have {_package(harness)} put in {own}"
            raise NotFoundError(f"{_missing(harness)}; {fix}")
        program = _install(harness, own)
    directory = harness.directory_of(program)
    harness.setup.mount(directory, at := f"{PLACE}/{harness.name}")
    inside = str(at / program.relative_to(directory))
    if not harness.node_version:
        return [inside]
    return ["node" if has_image else _bring_node(harness), inside]


def require_node(harness: Harness, sandbox: "Sandbox") -> None:
    """An older one would fail with a syntax error somewhere in the harness."""
    if harness.node_version:
        found = re.match(rb"v(\d+)\.", sandbox.exec([harness.command[0], "--version"]).stdout)
        if not found or int(found[1]) < harness.node_version:
            has = f"version {int(found[1])}" if found else "none that starts"
            raise HostError(f"{_needs_node(harness)}, and the sandbox has {has}")


def _needs_node(harness: Harness) -> str:
    return f"{harness.title} needs Node.js {harness.node_version} or later"


def _bring_node(harness: Harness) -> str:
    """Returns the user's Node.js as the sandbox has it, or the system's in place of a shim."""
    found = filter(None, map(harness.setup.which, ("node", "/usr/local/bin/node", "/usr/bin/node")))
    programs = (Path(each).resolve() for each in found)
    if not (node := next((each for each in programs if not _is_shim(each)), None)):
        raise NotFoundError(f"{_needs_node(harness)}; put its real program on the PATH")
    if node.is_relative_to("/usr"):
        return str(node)
    harness.setup.mount(node, at := f"{PLACE}/node/bin/node")
    if any((libraries := node.parent.parent / "lib").glob("libnode.so*")):  # As conda builds it.
        harness.setup.mount(libraries, f"{PLACE}/node/lib")
    return at


def _package(harness: Harness) -> str:
    return harness.package.format(cpu=_CPU)


def _users(harness: Harness) -> Path | None:
    """npm links a script, whose real program lies in another package, within it or beside it."""
    found = harness.setup.which(harness.name)
    if not found and harness.installers_place:
        found = harness.setup.which(str(Path.home() / harness.installers_place))
    if not found:
        return None
    linked = Path(found).resolve()
    if "node_modules" not in linked.parts:
        return None if harness.node_version or _is_shim(linked) else linked
    places = (
        each if each.name == "node_modules" else each / "node_modules" for each in linked.parents
    )
    return next(filter(None, (_in(each, harness) for each in places)), None)


def _is_shim(program: Path) -> bool:
    """A shim only starts the real program, which the sandbox would not have."""
    with program.open("rb") as file:
        return program.name in _VERSION_MANAGERS or file.read(2) == b"#!"


def _missing(harness: Harness) -> str:
    if found := harness.setup.which(harness.name):
        return f"{found} only starts {harness.title}, and cannot do so in a sandbox"
    return f"{harness.title} is not on the PATH"


def _in(node_modules: Path, harness: Harness) -> Path | None:
    return next(
        (each.resolve() for each in node_modules.glob(harness.programs.format(cpu=_CPU))), None
    )


def _is_wanted(harness: Harness, own: Path) -> bool:
    question = f"{_missing(harness)}. Install {_package(harness)} in {own}?"
    return sys.stdin.isatty() and click.confirm(question, default=True, err=True)


def _install(harness: Harness, own: Path) -> Path:
    """It appears only once it is whole. npm runs outside the project, and so ignores its .npmrc."""
    if not (npm := harness.setup.which("npm")):
        raise HostError(f"installing {harness.title} needs npm; install that first")
    say(f"installing {_package(harness)}")
    own.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=own.parent, prefix=".") as directory:
        (prefix := Path(directory, "new")).mkdir()
        command = [npm, "install", "--prefix", str(prefix), *_NPM_FLAGS, _package(harness)]
        done = subprocess.run(command, cwd=prefix, stdin=subprocess.DEVNULL, stdout=2, check=False)
        if done.returncode or not _in(prefix / "node_modules", harness):
            raise HostError(f"npm could not install {_package(harness)} for this machine")
        if not own.exists():  # Another terminal may have been first.
            prefix.rename(own)
    if not (program := _in(own / "node_modules", harness)):
        raise HostError(f"{own} has no {harness.name} in it; remove it")
    return program
