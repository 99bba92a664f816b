"""Shows the toolchains that are on the user's PATH, read-only.

Only the known parts of each are shown, since a toolchain's directory may also hold a login, as
~/.cargo does.
"""

import os
from pathlib import Path
from typing import NamedTuple

from nodeagent.cli.code.setup import Setup, users_path
from nodeagent.model.plan import HOME

_SYSTEM = ("/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin")
_INSTALLED_INSIDE = (f"{HOME}/.local/bin", f"{HOME}/.cargo/bin", f"{HOME}/go/bin")
_OF_A_PREFIX = ("bin", "include", "lib", "share")


class _Toolchain(NamedTuple):
    """This is a directory, with the globs of its parts that may be on the PATH."""

    name: str
    variable: str
    default: str
    on_path: tuple[str, ...]
    parts: tuple[str, ...] = ()
    """These are shown too, and the variable is then set. Without any, only the PATH leads there."""


_TOOLCHAINS = (
    _Toolchain("nvm", "NVM_DIR", ".nvm", ("versions/node/*/bin",)),
    _Toolchain(
        "pyenv",
        "PYENV_ROOT",
        ".pyenv",
        ("shims", "bin", "versions/*/bin"),
        ("bin", "libexec", "plugins", "pyenv.d", "shims", "version", "versions"),
    ),
    _Toolchain("cargo", "CARGO_HOME", ".cargo", ("bin",)),
    _Toolchain("Go's programs", "GOPATH", "go", ("bin",)),
    _Toolchain("Bun", "BUN_INSTALL", ".bun", ("bin",)),
    _Toolchain("Deno", "DENO_INSTALL", ".deno", ("bin",)),
)


def bring(setup: Setup) -> None:
    """Sets PATH to those of the user's entries that the sandbox has, in the same order."""
    path = []
    for entry in (Path(each) for each in dict.fromkeys(os.get_exec_path()) if os.path.isabs(each)):
        is_seen = entry.is_relative_to("/usr") or entry.is_relative_to(setup.project)
        if is_seen or _bring_entry(setup, entry):
            path.append(str(entry))
    setup.env["PATH"] = ":".join(dict.fromkeys([*path, *_SYSTEM, *_INSTALLED_INSIDE]))
    if "cargo" in setup.brought:
        rustup = users_path("RUSTUP_HOME", ".rustup")
        if _mount_all(setup, rustup, ("toolchains", "settings.toml")):
            setup.env["RUSTUP_HOME"] = str(rustup)


def _bring_entry(setup: Setup, entry: Path) -> bool:
    """Says whether the sandbox now has anything there. uv may lie in another's directory."""
    has_uv = _bring_uv(setup, entry)
    return any(_bring(setup, entry, each) for each in _TOOLCHAINS) or has_uv


def _bring(setup: Setup, entry: Path, toolchain: _Toolchain) -> bool:
    top = users_path(toolchain.variable, toolchain.default)
    if not any(entry in top.glob(each) for each in toolchain.on_path):
        return False
    if toolchain.parts:
        _mount_all(setup, top, toolchain.parts)
        setup.env[toolchain.variable] = str(top)
    else:
        _mount_all(setup, entry.parent, ("bin",) if entry.parent == top else _OF_A_PREFIX)
    setup.brought.append(toolchain.name)
    return True


def _bring_uv(setup: Setup, entry: Path) -> bool:
    """It lies among the user's other programs and scripts, which stay out."""
    if not (entry / "uv").is_file():
        return False
    _mount_all(setup, entry, ("uv", "uvx"))
    default = users_path("XDG_DATA_HOME", ".local/share") / "uv/python"
    if setup.mount(pythons := users_path("UV_PYTHON_INSTALL_DIR", str(default))):
        setup.env["UV_PYTHON_INSTALL_DIR"] = str(pythons)
    setup.brought.append("uv")
    return True


def _mount_all(setup: Setup, top: Path, names: tuple[str, ...]) -> bool:
    """Says whether any of them exists."""
    mounted = [name for name in names if setup.mount(top / name)]
    return bool(mounted)
