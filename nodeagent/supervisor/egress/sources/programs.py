"""Finds what a secret's command runs, and refuses what a sandbox could change. It all blocks."""

import contextlib
import os
import pwd
import re
import stat
from collections.abc import Sequence

import msgspec

from nodeagent.ipc.launcher import SYSTEM_PATH
from nodeagent.linux import links
from nodeagent.linux.mountinfo import is_within, other_views, read_mounts
from nodeagent.model import locations
from nodeagent.model.config import Config, Secret
from nodeagent.model.errors import InvalidInputError, quoted

_DEFAULT_USER = "nobody"
_INTERPRETER = re.compile(
    r"((ba|da|a|k|z|fi)?sh|python|pypy|perl|ruby|node(js)?|deno|bun|php|lua|[gm]?awk|pwsh|java)"
    r"[-0-9.]*"
)
_WRAPPERS = ("env", "timeout", "nice", "nohup", "setsid", "stdbuf", "flock", "busybox", "exec")
_SCRIPTS = (".sh", ".py", ".js", ".mjs", ".pl", ".rb", ".jar")
_KERNELS = re.compile("/proc/|/dev/(?!shm/)")
_URL = re.compile(r"\b(?!file:)[a-z][a-z0-9+.-]*://\S*")
_BETWEEN_WORDS = re.compile(r"""[\s=:,;|&<>()'"`@]+""")
_SAVED_FOR_WINDOWS = re.compile(rb"\xef\xbb\xbf|#!.*\r")
_HOME = re.compile(r"(?<![\w/])(~|\$HOME|\$\{HOME\})(?=/)")


class Program(msgspec.Struct, frozen=True):
    """This is a command that has passed the checks, with the account that is to run it."""

    path: str
    ids: tuple[int, int, tuple[int, ...]] | None
    """The uid, the gid and the groups, or None on a rootless node."""
    env: dict[str, str]
    depends_on: tuple[str, ...]
    """No sandbox may be given a writable mount that has one of these."""
    hint: str
    """This goes in the log when it fails, since its own words cannot."""


def check(secret: Secret, config: Config) -> Program:
    """Raises InvalidInputError, whose field is within the secret's entry."""
    assert secret.command
    ids, env = _account(secret.user, config)
    files = _Files(env["HOME"])
    path = files.add_command(secret.command)
    shared = _shared_places(config)
    for named, is_code in files.found.items():
        way = links.walk(named)
        why = _in_a_shared_place(way, shared) or (is_code and _open_to_sandboxes(way, config))
        if why:
            problem = f"a sandbox could change {quoted(named)}, since {why}; move it elsewhere"
            raise InvalidInputError(problem, field="command")
    # What lies deeper in a directory that an argument names is no concern of the command's.
    depends_on = (os.path.join(p, "*") if os.path.isdir(p) else p for p in files.found)
    hint = f"it runs as {env['USER']}"
    if _SAVED_FOR_WINDOWS.match(_first_line(path)):
        hint += ", and was saved with a BOM or Windows line endings"
    return Program(path, ids, env, tuple(depends_on), hint)


def _account(
    user: str | None, config: Config
) -> tuple[tuple[int, int, tuple[int, ...]] | None, dict[str, str]]:
    own = os.geteuid()
    user = user or (str(own) if own else _DEFAULT_USER)
    is_number = bool(re.fullmatch("[0-9]{1,9}|1[0-9]{9}", user))
    try:
        entry = pwd.getpwuid(int(user)) if is_number else pwd.getpwnam(user)
        name, uid, gid, home = entry.pw_name, entry.pw_uid, entry.pw_gid, entry.pw_dir
    except KeyError:
        if not is_number:
            raise InvalidInputError(f"this host has no user {quoted(user)}", field="user") from None
        name, uid, gid, home = user, int(user), int(user), "/"
    if own and uid != own:
        problem = "a node that is not root can run a command only as its own user; remove the key"
        raise InvalidInputError(problem, field="user")
    if not own and _is_a_sandboxs(uid, config):
        raise InvalidInputError(f"{uid} is among the uids that sandboxes get", field="user")
    home = (own and os.environ.get("HOME")) or home
    env = {"PATH": SYSTEM_PATH, "HOME": home, "USER": name, "LOGNAME": name, "LANG": "C.UTF-8"}
    return None if own else (uid, gid, tuple(os.getgrouplist(name, gid))), env


class _Files:
    """This collects the paths that a command names, as far as they can be told from its words."""

    def __init__(self, home: str) -> None:
        self._home = home
        self.found: dict[str, bool] = {}
        """This says of each path whether it is run. The others may only be read or written."""

    def add_command(self, command: Sequence[str]) -> str:
        """Returns the path of its program."""
        program = self._add_program(command[0])
        wants_script, wants_program = _is_interpreter(program), _is_wrapper(program)
        for argument in command[1:]:
            path = os.path.join("/", argument)  # The command starts in the root directory.
            if wants_program and os.path.isfile(_candidates(argument)[-1]):
                wrapped = self._add_program(argument)
                wants_script, wants_program = _is_interpreter(wrapped), _is_wrapper(wrapped)
            elif wants_script and os.path.isfile(path) and not _KERNELS.match(path):
                self._add_code(path)
                wants_script = False
            else:
                wants_script = wants_script and argument != "-c"
                self._add_named_in(argument)
        return program

    def _add_named_in(self, argument: str) -> None:
        """Adds an argument that is a path, and those within one, as in `--file=PATH` or `sh -c`."""
        text = _HOME.sub(lambda _: self._home, _URL.sub(" ", argument))
        for written in dict.fromkeys([argument, *_BETWEEN_WORDS.split(text)]):
            word = re.sub("^-[A-Za-z](?=/)", "", written)
            if _KERNELS.match(path := os.path.join("/", word)):
                continue
            is_file = os.path.isfile(path)
            if is_file and (os.access(path, os.X_OK) or path.endswith(_SCRIPTS)):
                self._add_code(path)
            elif is_file or word.startswith("/") or ("/" in word and os.path.lexists(path)):
                self.found.setdefault(path, False)

    def _add_program(self, name: str) -> str:
        *passed_over, path = _candidates(name)
        for each in passed_over:  # A program that appeared there would be run instead.
            self.found[each] = True
        self._add_code(path)
        return path

    def _add_code(self, path: str) -> None:
        if not self.found.get(path):
            self.found[path] = True
            line = _first_line(path)
            if line.startswith(b"#!") and (interpreter := os.fsdecode(line[2:]).split()):
                self.add_command(interpreter)


def _candidates(name: str) -> list[str]:
    """Returns the places where a program is looked for, up to the first that has it."""
    if "/" in name:
        return [os.path.join("/", name)]
    places = [os.path.join(directory, name) for directory in SYSTEM_PATH.split(":")]
    found = (
        n for n, each in enumerate(places, 1) if os.path.isfile(each) and os.access(each, os.X_OK)
    )
    return places[: next(found, len(places))]


def _first_line(path: str) -> bytes:
    with contextlib.suppress(OSError):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                return file.readline(256).partition(b"\0")[0]
    return b""


def _is_interpreter(path: str) -> bool:
    names = (os.path.basename(each) for each in (path, os.path.realpath(path)))
    return any(map(_INTERPRETER.fullmatch, names))


def _is_wrapper(path: str) -> bool:
    return os.path.basename(path) in _WRAPPERS


def _shared_places(config: Config) -> dict[str, str]:
    """Returns the directories in which sandboxes write, under every name that a mount gives."""
    named = {
        str(each.path): "sandboxes may mount writable" for each in config.mounts if each.writable
    }
    for private in (False, True):
        named[config.state_dir or locations.default_state_dir(private=private)] = "is the volume"
        named[config.cache_dir or locations.default_cache_dir(private=private)] = "is the cache"
    mounts = read_mounts()
    return {
        view: f"{path}, which {what}"
        for path, what in named.items()
        for view in other_views(os.path.realpath(path), mounts)
    }


def _in_a_shared_place(way: list[str], shared: dict[str, str]) -> str:
    within = (what for each in way for place, what in shared.items() if is_within(each, place))
    return next((f"it is reached through {what}" for what in within), "")


def _open_to_sandboxes(way: list[str], config: Config) -> str:
    """Looks for a file or a directory whose owner or mode lets a sandbox's uid change it."""
    for each in way:
        try:
            found = os.lstat(each)
        except OSError:
            above = os.path.dirname(each)
            with contextlib.suppress(OSError):
                if _is_writable(os.lstat(above), config):
                    return f"{quoted(each)} is missing, and any user can create it"
            continue
        if _is_a_sandboxs(found.st_uid, config):
            return f"{quoted(each)} belongs to a uid that sandboxes get"
        # In a sticky directory, such as /tmp, only an entry's owner can replace it.
        is_sticky = stat.S_ISDIR(found.st_mode) and found.st_mode & stat.S_ISVTX
        if _is_writable(found, config) and not (is_sticky or stat.S_ISLNK(found.st_mode)):
            return f"the mode of {quoted(each)} lets others write to it"
    return ""


def _is_writable(found: os.stat_result, config: Config) -> bool:
    by_group = found.st_mode & stat.S_IWGRP and _is_a_sandboxs(found.st_gid, config)
    return bool(by_group or found.st_mode & stat.S_IWOTH)


def _is_a_sandboxs(number: int, config: Config) -> bool:
    return number in config.uids or number in config.volume.agent_uids
