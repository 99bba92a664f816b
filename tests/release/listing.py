"""Lists what users of the installed nodeagent can rely on, and compares two such listings.

To record a release, run this in a checkout of it:

    mkdir tests/release/VERSION
    .venv/bin/python tests/release/listing.py >tests/release/VERSION/listing.json
    .venv/bin/buf build proto --exclude-source-info -o tests/release/VERSION/proto.binpb

A class that the docs give no import path is listed under the call that returns it, such as
`Client.sandbox()`. test_listing.py has the paths from which 0.1.0 let users import those classes.
"""

import enum
import importlib
import importlib.metadata
import inspect
import json
import pkgutil
import socket
import tempfile
import typing
from unittest import mock

import click
import msgspec

import nodeagent
import nodeagent.v1
from nodeagent.model.config import Config
from nodeagent.model.profile import Profile
from nodeagent.model.spec import Spec

MODEL_MODULES = ("errors", "governance", "images", "plan", "sessions", "spec", "status")
PROTOCOLS = ("__enter__", "__exit__", "__aenter__", "__aexit__")
GROWING = ("has", "bases", "choices", "names", "variables")
"""These facts are lists that a later version may add to."""


def listing():
    """Maps each public name to the facts about it."""
    return dict([*_clients(), *_model(), *_generated(), *_commands(), *_files()])


def breaks(released, current):
    """Says what worked with the released listing and would not with the current one."""
    for name, facts in released.items():
        if name not in current:
            yield f"{name} is gone"
            continue
        for fact, was in facts.items():
            now = current[name].get(fact)
            if fact in ("positional", "arguments"):
                if (now or [])[: len(was)] != was:
                    yield f"{name}: the order was {was}, and is {now}"
            elif fact in GROWING:
                yield from (f"{name} lost {each}" for each in was if each not in (now or ()))
            elif fact == "required":
                yield from (f"{name} now requires {each}" for each in now or () if each not in was)
            elif fact == "defaults":
                for key, value in was.items():
                    if (found := (now or {}).get(key, "absent")) != value:
                        yield f"{name}: the default of {key} was {value!r}, and is {found!r}"
            elif now != was:
                yield f"{name}: {fact} was {was!r}, and is {now!r}"


def _plain(value):
    """Returns the value as JSON, in a form that a new optional field does not change."""
    if isinstance(value, msgspec.Struct):
        fields = ((each, getattr(value, each.name)) for each in msgspec.structs.fields(value))
        return {each.name: _plain(item) for each, item in fields if item != _default(each)}
    if isinstance(value, tuple | list):
        return [*map(_plain, value)]
    return repr(value) if isinstance(value, bytes) else json.loads(json.dumps(value))


def _default(field):
    return field.default if field.default_factory is msgspec.NODEFAULT else field.default_factory()


def _signature(function):
    everything = inspect.signature(function).parameters.values()
    parameters = [p for p in everything if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
    if isinstance(function, type) and issubclass(function, msgspec.Struct):
        fields = msgspec.structs.fields(function)
        defaults = {each.name: _default(each) for each in fields if not each.required}
    return {
        "positional": [p.name for p in parameters if p.kind is not p.KEYWORD_ONLY],
        "names": [p.name for p in parameters if p.kind is not p.POSITIONAL_ONLY],
        "required": [p.name for p in parameters if p.name not in defaults],
        "defaults": {name: _plain(value) for name, value in defaults.items()},
    }


def _members(name, instance):
    names = [each for each in dir(instance) if not each.startswith("_") or each in PROTOCOLS]
    yield name, {"has": names}
    for each in names:
        if each not in PROTOCOLS and callable(method := getattr(instance, each)):
            yield f"{name}.{each}", _signature(method)


def _clients():
    yield "nodeagent", {"has": [each for each in nodeagent.__all__ if hasattr(nodeagent, each)]}
    yield "nodeagent.Tls", _signature(nodeagent.Tls)
    yield "Client.run()", _class(typing.get_type_hints(nodeagent.Client.run)["return"])
    # Making a handle calls no node, so a socket that only listens will do.
    with tempfile.TemporaryDirectory() as directory, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"{directory}/api.sock")
        listener.listen()
        for name in ("Client", "AsyncClient"):
            kind = getattr(nodeagent, name)
            client = kind(f"unix:{directory}/api.sock")
            yield f"nodeagent.{name}", _signature(kind)
            yield from _members(f"{name}()", client)
            yield from _members(f"{name}.sandbox()", client.sandbox("0" * 12))
            yield from _members(f"{name}.session()", client.session("agent", "session"))


def _class(kind):
    if issubclass(kind, enum.Enum):
        return {"has": [f"{each.name}={each.value}" for each in kind]}
    facts = _signature(kind)
    if issubclass(kind, Exception):
        error = kind(*({} for _ in facts["required"]))
        return facts | {
            "has": [each for each in vars(error) if each != "is_audited"],
            "bases": [each.__name__ for each in kind.__mro__[1:-2]],
            "reason": kind.reason,
            "status": kind.status,
        }
    if kind.__module__ != Spec.__module__:  # The properties of a spec serve the supervisor.
        properties = inspect.getmembers(kind, lambda each: isinstance(each, property))
        facts["has"] = [name for name, _ in properties]
    return facts


def _model():
    for module in (importlib.import_module(f"nodeagent.model.{each}") for each in MODEL_MODULES):
        for name, kind in inspect.getmembers(module, inspect.isclass):
            is_own = kind.__module__ == module.__name__ or name in vars(module).get("__all__", ())
            is_data = issubclass(kind, msgspec.Struct | enum.Enum | Exception)
            if is_own and is_data and name not in ("AuditFilter", "Section", "Workload"):
                yield f"{module.__name__}.{name}", _class(kind)


def _generated():
    """Lists the generated modules. What their messages hold is left to `buf breaking`."""
    for found in pkgutil.iter_modules(nodeagent.v1.__path__, "nodeagent.v1."):
        members = inspect.getmembers(importlib.import_module(found.name))
        names = [name for name, each in members if inspect.isclass(each) or name.startswith("add_")]
        yield found.name, {"has": names}


class _Intercepted(BaseException):
    """Carries the root command out of the program's entry point."""


def _commands():
    def intercept(command, *_, **__):
        raise _Intercepted(command)

    (script, *_) = importlib.metadata.entry_points(group="console_scripts", name="nodeagent")
    try:
        with mock.patch.object(click.Command, "main", intercept):
            script.load()()
    except _Intercepted as intercepted:
        yield from _command("$ nodeagent", intercepted.args[0], None)


def _command(name, command, parent):
    context = click.Context(command, parent, **command.context_settings)
    parameters = command.get_params(context)
    arguments = [each for each in parameters if isinstance(each, click.Argument)]
    options = [each for each in parameters if isinstance(each, click.Option)]
    required = [f"argument {n}" for n, each in enumerate(arguments, 1) if each.required]
    required += [max(each.opts, key=len) for each in options if each.required]
    yield name, {"arguments": [each.nargs for each in arguments], "required": required}
    for option in options:
        info = option.to_info_dict()
        facts = {
            "names": sorted(option.opts + option.secondary_opts),
            "takes": 0 if option.is_flag else option.nargs,
            "default": _plain(None if callable(info["default"]) else info["default"]),
            "choices": [*map(str, info["type"].get("choices", ()))],
            "variables": [option.envvar] if option.envvar else [],
        }
        repeats = {"repeats": True} if option.multiple else {}
        yield f"{name} {max(option.opts, key=len)}", facts | repeats
    if isinstance(command, click.Group):
        for each in command.list_commands(context):
            yield from _command(f"{name} {each}", command.get_command(context, each), context)


def _files():
    for name, kind in {"spec": Spec, "config": Config, "profile": Profile}.items():
        yield from _keys(f"{name} file", kind, None)


def _keys(name, kind, default):
    """Lists the keys at and below one place in a file, where `*` stands for any entry."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (tuple, list, dict):
        yield from _keys(f"{name}.*", arguments[-1 if origin is dict else 0], None)
    elif origin:
        for each in arguments:
            yield from _keys(name, each, default)
    elif issubclass(kind, enum.Enum):
        yield f"{name} (values)", {"choices": [each.value for each in kind]}
    elif issubclass(kind, msgspec.Struct):
        fields = msgspec.structs.fields(kind)
        defaults = {
            each.name: _default(each) if default is None else getattr(default, each.name)
            for each in fields
            if not each.required
        }
        facts = {
            "names": [each.name for each in fields],
            "required": [each.name for each in fields if each.required],
            "defaults": {key: _plain(value) for key, value in defaults.items()},
        }
        yield name, facts
        for each in fields:
            yield from _keys(f"{name}.{each.name}", each.type, defaults.get(each.name))


if __name__ == "__main__":
    lines = (f"{json.dumps(name)}: {json.dumps(facts)}" for name, facts in listing().items())
    print("{", ",\n".join(lines), "}", sep="\n")
