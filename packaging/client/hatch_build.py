"""Puts the client's part of the `nodeagent` package into a wheel or an sdist."""

from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

PARTS = (
    "*.py",
    "py.typed",
    "cli/*.py",
    "cli/code/__init__.py",
    "cli/code/command.py",  # The rest of `code` needs a node.
    "cli/commands/*.py",
    "cli/display/*.py",
    "client/**/*.py",
    "gateway/**/*.py",
    "integrations/**/*.py",
    "model/**/*.py",
    "v1/*.py",
    "v1/*.pyi",
)


class ClientFiles(BuildHookInterface):
    """This hook finds the package in an sdist, where it is beside this file, or in a checkout."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        here = Path(self.root).resolve()
        top = here if (here / "PKG-INFO").exists() else here.parents[1]
        for part in PARTS:
            if not (files := sorted((top / "nodeagent").glob(part))):
                raise FileNotFoundError(f"{top} has no nodeagent/{part}; build in a whole checkout")
            for path in files:
                build_data["force_include"][str(path)] = path.relative_to(top).as_posix()
