"""Asks the host's git about a project, and brings the user's identity into the sandbox.

The project is not trusted, so these ask only what git answers without running any of its commands.
"""

import hashlib
import os
import re
import subprocess
from collections.abc import Iterable
from pathlib import Path

from nodeagent.cli.code.setup import Setup, users_path

_BROUGHT = ("user.name", "user.email", "init.defaultbranch", "core.autocrlf", "pull.rebase")
_IDENTITY_VARIABLES = [
    f"GIT_{who}_{what}" for who in ("AUTHOR", "COMMITTER") for what in ("NAME", "EMAIL")
]
_PATIENCE_SECONDS = 30
_MAX_COMPARED = 4 << 20


def _output(setup: Setup, *arguments: str | Path, within: Path | None = None) -> bytes | None:
    """Returns what git prints, or None if it fails or is absent."""
    if not (git := setup.which("git")):
        return None
    done = subprocess.run(
        [git, "-c", "core.fsmonitor=false", *arguments],
        cwd=within or setup.project,
        # A partial clone would fetch a missing object, with a command of the project's choosing.
        env=os.environ | {"GIT_ALLOW_PROTOCOL": "none"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        timeout=_PATIENCE_SECONDS,
        check=False,
    )
    return None if done.returncode else done.stdout


def ask(setup: Setup, *arguments: str | Path, within: Path | None = None) -> list[str]:
    """Returns the fields of what git prints with `-z`."""
    return os.fsdecode(_output(setup, *arguments, within=within) or b"").split("\0")[:-1]


def content_of(setup: Setup, object_id: str) -> bytes | None:
    return _output(setup, "cat-file", "blob", object_id)


def settings(
    setup: Setup, *source: str | Path, within: Path | None = None
) -> list[tuple[str, str, str]]:
    """Returns the file, the key and the value of each setting, with the strongest last."""
    fields = ask(
        setup, "config", *source, "--includes", "--list", "--show-origin", "-z", within=within
    )
    pairs = zip(fields[::2], fields[1::2], strict=False)
    in_files = ((origin, entry) for origin, entry in pairs if origin.startswith("file:"))
    return [
        (origin.removeprefix("file:"), *entry.partition("\n")[::2]) for origin, entry in in_files
    ]


def tracked(setup: Setup) -> dict[str, str]:
    """Returns the object id of each of the project's files that git has."""
    entries = (each.partition("\t") for each in ask(setup, "ls-files", "--stage", "-z"))
    return {path: about.split()[1] for about, _, path in entries}


def is_object(path: Path, object_id: str) -> bool:
    """Says whether the file has just the content that git has under that id."""
    if path.is_symlink() or not path.is_file() or path.stat().st_size > _MAX_COMPARED:
        return False
    content, algorithm = path.read_bytes(), "sha1" if len(object_id) == 40 else "sha256"
    return hashlib.new(algorithm, b"blob %d\0%s" % (len(content), content)).hexdigest() == object_id


def bring_identity(setup: Setup, ignored: Iterable[str]) -> None:
    """`ignored` has globs from the top of the project, which `git add -A` must not try to read."""
    found = settings(setup)
    values = {key: value for _, key, value in found}
    lines = [
        f"[{key.partition('.')[0]}]\n\t{key.partition('.')[2]} = {_quoted(values[key])}\n"
        for key in _BROUGHT
        if key in values
    ]
    setup.home_files[".config/git/config"] = os.fsencode("".join(lines))
    setup.env |= {name: os.environ[name] for name in _IDENTITY_VARIABLES if name in os.environ}
    if "user.email" in values:
        setup.brought.append("git identity")

    own = _users_ignore_file(setup, found)
    patterns = own.read_bytes() + b"\n" if own else b""
    patterns += b"".join(b"/%s\n" % os.fsencode(each.removeprefix("./")) for each in ignored)
    setup.home_files[".config/git/ignore"] = patterns


def _users_ignore_file(setup: Setup, found: list[tuple[str, str, str]]) -> Path | None:
    """The project must not choose which of the user's files is copied in."""
    own = users_path("XDG_CONFIG_HOME", ".config") / "git/ignore"
    for origin, key, value in found:
        if key == "core.excludesfile" and not _is_the_projects(setup, origin):
            own = Path(os.path.expanduser(value))
    is_users = own.is_absolute() and not setup.protect_way_to(own)
    return own if is_users and os.path.isfile(own) else None


def _is_the_projects(setup: Setup, origin: str) -> bool:
    file = (setup.project / origin).resolve()
    return file.is_relative_to(setup.project) or ".git" in file.parts


def _quoted(value: str) -> str:
    return '"' + re.sub(r'["\\]', r"\\\g<0>", value).replace("\n", "\\n") + '"'
