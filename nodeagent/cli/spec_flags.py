"""The flags that make up a spec, on top of a spec file."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

import click
from msgspec.structs import replace

from nodeagent.cli.context import read_labels, split_setting
from nodeagent.model.decode import decode, load
from nodeagent.model.errors import InvalidInputError, NodeagentError
from nodeagent.model.spec import Spec

_LIMITS = ("memory", "pids", "cpus", "disk")
_SETTINGS = (
    "timeout",
    "idle_timeout",
    "tier",
    "profile",
    "image",
    "workspace",
    "socket_only",
    "user",
    "cwd",
    "ephemeral",
    "snapshot",
    "hibernate",
    "same_path",
    "review",
    "changes",
    "user_name",
    "awake_timeout",
    "awake_timeout_hibernates",
    "explicit_wake",
)
_IDENTITY = ("agent", "session")
_LISTED: dict[str, tuple[str, Callable[[str], object]]] = {
    "allow": ("egress", lambda host: {"allow": host}),
    "use": ("egress", lambda name: {"use": name}),
    "ro": ("mounts", lambda path: {"path": path}),
    "rw": ("mounts", lambda path: {"path": path, "writable": True}),
    "hide": ("hide", str),
    "protect": ("protect", str),
}
"""Each of these flags adds an entry to one of the spec's lists."""
_COLLECTED = ("file", "env", "label", *_LISTED)

_OPTIONS = {
    "file": ("-f", "SPEC", "A spec file, in YAML or JSON."),
    "allow": ("", "HOST", "Allow egress to HOST, *.SUFFIX or HOST:PORT. Repeats."),
    "use": ("", "NAME", "Add the rules of this set in the node's config. Repeats."),
    "env": ("-e", "K=V", "Set a variable. Repeats."),
    "ro": ("", "PATH", "Show a path of the node, read-only. Repeats."),
    "rw": ("", "PATH", "Show a path of the node, writable. Repeats."),
    "workspace": ("", "DIR", "Work in this directory of the node, not a temporary one."),
    "same_path": ("", "", "Show the workspace at its path on the node."),
    "hide": ("", "GLOB", "Keep these paths of the workspace from being read. Repeats."),
    "protect": ("", "GLOB", "Keep these paths of the workspace from being changed. Repeats."),
    "review": ("", "", "Hold its writes to the workspace, for `changes`."),
    "changes": ("", "ID", "With --review, go on from these held changes, or from none with `new`."),
    "memory": ("", "SIZE", "Cap memory and swap, like 512Mi."),
    "pids": ("", "N", "Cap processes and threads."),
    "cpus": ("", "N", "Cap CPU time, in cores."),
    "disk": ("", "SIZE", "Cap temporary files, changes to an image, and what the volume keeps."),
    "max_tokens": ("", "N", "Refuse model requests once it has used this many tokens."),
    "timeout": ("", "TIME", "Stop after this long, like 90s or 30m."),
    "idle_timeout": ("", "TIME", "Stop after doing nothing for this long."),
    "awake_timeout": ("", "TIME", "Stop after staying awake for this long at a time."),
    "socket_only": ("", "", "Reach the proxy through its Unix socket alone."),
    "tier": ("", "NAME", "trusted, standard, or untrusted for gVisor."),
    "profile": ("", "NAME", "default, or nested for programs that start bubblewrap."),
    "image": ("", "NAME", "Use this image as the root filesystem; see `image ls`."),
    "user": ("", "NAME", "agent, or root to install packages in an image."),
    "user_name": ("", "NAME", "Call the ordinary user this, with the home /home/NAME."),
    "cwd": ("-w", "PLACE", "Start commands in this directory of the sandbox."),
    "snapshot": ("", "NAME", "Start from this snapshot's files; see `snapshot ls`."),
    "hibernate": ("", "", "Keep its files when it idles or its node stops, and wake on demand."),
    "awake_timeout_hibernates": ("", "", "With --hibernate, do that when --awake-timeout passes."),
    "explicit_wake": ("", "", "With --hibernate, wake for `unpause` and not on demand."),
    "label": ("", "K=V", "Tag it, for `ls`, `stop` and `audit`. Repeats."),
    "ephemeral": ("", "", "Have the agent's policy, but a temporary workspace."),
    "agent": ("", "NAME", "Run as this agent, whose workspace is kept."),
    "session": ("", "NAME", "Run in this session of the agent, whose home is kept."),
}


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


class SpecFlags:
    """This merges the spec flags into the spec file.

    A flag that repeats adds to the file's list, and any other flag overrides the file's value.
    """

    def __init__(self, given: dict[str, Any]) -> None:
        if len(given["file"]) > 1:
            raise InvalidInputError("is given twice; a sandbox has one spec file", source="-f")
        self._file: str | None = next(iter(given["file"]), None)
        self._flag_of = {name: _flag(name) for name in (*_IDENTITY, "harness")}
        self.identity: dict[str, Any] = {name: given[name] or "" for name in _IDENTITY}
        for name in _IDENTITY:
            if given[name] == "":  # As from an unset variable, when all that it did would be lost.
                raise InvalidInputError("is empty; give a name", source=_flag(name))
        spec = Spec() if self._file is None else load(Spec, self._file)
        for name in _LIMITS:
            if given[name] is not None:
                limits = self._read(name, f"limits.{name}", {"limits": {name: given[name]}}).limits
                spec = replace(spec, limits=replace(spec.limits, **{name: getattr(limits, name)}))
        if (tokens := given["max_tokens"]) is not None:
            budget = self._read("max_tokens", "budget", {"budget": {"tokens": tokens}}).budget
            spec = replace(spec, budget=budget)
        for name in _SETTINGS:
            if given[name] not in (None, False):
                value = getattr(self._read(name, name, {name: given[name]}), name)
                spec = replace(spec, **{name: value})
        for name, (field, entry) in _LISTED.items():
            for value in given[name]:
                before = getattr(spec, field) or ()
                added = self._read(name, f"{field}[{len(before)}]", {field: [entry(value)]})
                spec = replace(spec, **{field: before + getattr(added, field)})
        added = self._read("env", "env", {"env": dict(map(split_setting, given["env"]))})
        labels = self._read("label", "labels", {"labels": read_labels(given["label"])}).labels
        self.spec = replace(spec, env=spec.env | added.env, labels=spec.labels | labels)

    def _read(self, name: str, field: str, fragment: dict[str, object]) -> Spec:
        self._flag_of[field] = _flag(name)
        try:
            return decode(Spec, fragment, base=os.getcwd())
        except NodeagentError as error:
            error.source, error.field = _flag(name), ""
            raise

    @contextlib.contextmanager
    def naming_source(self) -> Iterator[None]:
        """Names the flag or the file behind a field that the node refused."""
        try:
            yield
        except NodeagentError as error:
            top = error.field.partition(".")[0]
            if flag := self._flag_of.get(error.field) or self._flag_of.get(top):
                error.source, error.field = error.source or flag, ""
            elif self._file and top.partition("[")[0] in Spec.__struct_fields__:
                error.source = error.source or self._file
            raise


def spec_flags(command: Callable[..., Any]) -> Callable[..., Any]:
    """Adds the flags, and passes them to the command as `flags`."""

    @functools.wraps(command)
    def with_flags(*arguments: Any, **options: Any) -> Any:
        flags = SpecFlags({name: options.pop(name) for name in _OPTIONS})
        with flags.naming_source():
            return command(*arguments, flags=flags, **options)

    decorated: Callable[..., Any] = with_flags
    for name, (short, metavar, text) in reversed(_OPTIONS.items()):
        kind: dict[str, Any] = {"multiple": name in _COLLECTED, "metavar": metavar}
        if metavar in ("SPEC", "PATH", "DIR"):
            kind["type"] = click.Path(readable=False)
        names = [*filter(None, [short]), _flag(name)]
        option = click.option(*names, help=text, **(kind if metavar else {"is_flag": True}))
        decorated = option(decorated)
    return decorated
