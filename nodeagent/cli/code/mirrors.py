"""Finds the hosts that the user's pip, npm and git are set to use, and has the sandbox's use them.

It reads their files rather than running them, since a project can make each of them run its code.
"""

import configparser
import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from nodeagent.cli.code import git
from nodeagent.cli.code.network import Network, without_login
from nodeagent.cli.code.setup import Setup, users_path

_PIP_SETTINGS = {"index-url": "PIP_INDEX_URL", "extra-index-url": "PIP_EXTRA_INDEX_URL"}
_UV_VARIABLES = ("UV_DEFAULT_INDEX", "UV_INDEX_URL", "UV_EXTRA_INDEX_URL")


def bring(setup: Setup, network: Network) -> dict[str, str]:
    """Returns the tool that uses each host."""
    tools: dict[str, str] = {}

    def reachable(tool: str, urls: str) -> str:
        found = []
        for url in urls.split():
            with contextlib.suppress(ValueError):  # Such as a directory, or ssh.
                inside, host = network.add(url)
                found.append(inside.partition("?")[0])
                tools.setdefault(host, tool)
                if tool != "git" and (without_login(url) != url or "?" in url):
                    setup.notices.append(f"{tool}'s login for {host} is left out")
        return " ".join(found)

    for tool, variable, urls in (*_pip_indexes(), *_uv_indexes()):
        if inside := reachable(tool, urls):
            setup.env[variable] = inside
    if trusted := os.environ.get("PIP_TRUSTED_HOST") or _pip_settings().get("trusted-host"):
        setup.env["PIP_TRUSTED_HOST"] = trusted
    registries = {key: reachable("npm", url) for key, url in _npm_registries(setup).items()}
    if lines := "".join(f"{key}={url}\n" for key, url in registries.items() if url):
        setup.home_files[".npmrc"] = lines.encode()
    for _, key, value in git.settings(setup):
        if re.fullmatch(r"remote\..*\.url", key):
            reachable("git", value)
        elif rewritten := re.fullmatch(r"url\.(.*)\.insteadof", key):
            reachable("git", rewritten[1])
    return tools


def _pip_indexes() -> Iterator[tuple[str, str, str]]:
    settings = _pip_settings()
    for key, variable in _PIP_SETTINGS.items():
        yield "pip", variable, os.environ.get(variable) or settings.get(key, "")


def _uv_indexes() -> Iterator[tuple[str, str, str]]:
    return (("uv", variable, os.environ.get(variable, "")) for variable in _UV_VARIABLES)


def _pip_settings() -> dict[str, str]:
    files = [Path("/etc/xdg/pip/pip.conf"), Path("/etc/pip.conf"), Path.home() / ".pip/pip.conf"]
    files.append(users_path("XDG_CONFIG_HOME", ".config") / "pip/pip.conf")
    files += map(Path, filter(None, [os.environ.get("PIP_CONFIG_FILE")]))
    found: dict[str, str] = {}
    for file in files:
        with contextlib.suppress(configparser.Error, UnicodeError):  # pip says what is wrong there.
            (parser := configparser.RawConfigParser()).read(file, encoding="utf-8-sig")
            for section in filter(parser.has_section, ("global", "install")):
                found |= {key.replace("_", "-"): value for key, value in parser.items(section)}
    return found


def _npm_registries(setup: Setup) -> dict[str, str]:
    """Returns the default registry and those of scopes, by their keys in an .npmrc."""
    variables = {name.lower(): value for name, value in os.environ.items()}
    file, text = Path(variables.get("npm_config_userconfig") or Path.home() / ".npmrc"), ""
    with contextlib.suppress(OSError):
        text = file.read_text(encoding="utf-8-sig", errors="replace")
    line = r"""^\s*((?:@[\w.-]+:)?registry)\s*=\s*["']?([^\s"']+)"""
    found = dict(re.findall(line, text, re.MULTILINE))
    if re.search(r"^[^#;]*_(auth|password)", text, re.MULTILINE):
        setup.notices.append(f"the logins in {file} are left out")
    if default := variables.get("npm_config_registry"):
        found["registry"] = default
    return found
