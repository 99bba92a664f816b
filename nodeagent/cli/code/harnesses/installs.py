"""Finds the user's install of a harness, or makes one. Its program runs only in the sandbox."""

import platform
import subprocess
import sys
import tempfile
from pathlib import Path

import click

from nodeagent.cli.code.harnesses.base import Harness
from nodeagent.cli.context import say
from nodeagent.model import locations
from nodeagent.model.errors import HostError, NotFoundError

PLACE = "/opt/nodeagent-harness"
_VERSION_MANAGERS = ("mise", "volta-shim", "snap")
_NPM_FLAGS = (
    "--ignore-scripts",
    "--no-audit",
    "--no-fund",
    "--no-package-lock",
    "--loglevel=error",
)


def bring(harness: Harness, *, install: bool) -> str:
    """Mounts the harness, and returns its program in the sandbox.

    With `install`, that is the tested version, even if the user has another.
    """
    own = Path(locations.data_dir(), "harnesses", harness.package.rpartition("/")[2])
    program = (None if install else _users(harness)) or _in(own / "node_modules", harness)
    if not program:
        if not (install or _is_wanted(harness, own)):
            fix = f"give --install to have {harness.package} put in {own}"
            raise NotFoundError(f"{_missing(harness)}; {fix}")
        program = _install(harness, own)
    directory = harness.directory_of(program)
    harness.setup.mount(directory, at := f"{PLACE}/{harness.name}")
    return str(at / program.relative_to(directory))


def _users(harness: Harness) -> Path | None:
    """npm links a script, whose real program lies in another package, within it or beside it."""
    if not (found := harness.setup.which(harness.name)):
        return None
    linked = Path(found).resolve()
    if "node_modules" not in linked.parts:
        return None if _is_shim(linked) else linked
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
    cpu = "arm64" if platform.machine() == "aarch64" else "x64"
    return next(
        (each.resolve() for each in node_modules.glob(harness.programs.format(cpu=cpu))), None
    )


def _is_wanted(harness: Harness, own: Path) -> bool:
    question = f"{_missing(harness)}. Install {harness.package} in {own}?"
    return sys.stdin.isatty() and click.confirm(question, default=True, err=True)


def _install(harness: Harness, own: Path) -> Path:
    """It appears only once it is whole. npm runs outside the project, and so ignores its .npmrc."""
    if not (npm := harness.setup.which("npm")):
        raise HostError(f"installing {harness.title} needs npm; install that first")
    say(f"installing {harness.package}")
    own.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=own.parent, prefix=".") as directory:
        (prefix := Path(directory, "new")).mkdir()
        command = [npm, "install", "--prefix", str(prefix), *_NPM_FLAGS, harness.package]
        done = subprocess.run(command, cwd=prefix, stdin=subprocess.DEVNULL, stdout=2, check=False)
        if done.returncode or not _in(prefix / "node_modules", harness):
            raise HostError(f"npm could not install {harness.package} for this machine")
        if not own.exists():  # Another terminal may have been first.
            prefix.rename(own)
    if not (program := _in(own / "node_modules", harness)):
        raise HostError(f"{own} has no {harness.name} in it; remove it")
    return program
