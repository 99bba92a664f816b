"""One run of a coding agent: sets its sandbox up, hands it the terminal, and reports on its end."""

import contextlib
import os
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

import nodeagent
from nodeagent.cli.code import git, mirrors, reports, repository, runnable, settings, toolchains
from nodeagent.cli.code.harnesses import HARNESSES, installs
from nodeagent.cli.code.harnesses.base import Harness
from nodeagent.cli.code.network import Network
from nodeagent.cli.code.settings import ProjectSettings, merged
from nodeagent.cli.code.setup import Setup
from nodeagent.cli.commands.changes import tell_of_held_changes
from nodeagent.cli.commands.running import follow
from nodeagent.cli.console import Console, unwinding_at_signals
from nodeagent.cli.spec_flags import SpecFlags
from nodeagent.client.blocking import Client, Sandbox
from nodeagent.client.discovery import FoundNode, PrivateNode
from nodeagent.model.decode import HostPath, decode
from nodeagent.model.errors import (
    HostError,
    InvalidInputError,
    NodeagentError,
    RefusedError,
    quoted,
)
from nodeagent.model.globs import WorkspaceGlob
from nodeagent.model.spec import Limits, Spec

_AGENT = "code"
_TERMINAL_VARIABLES = ("TERM", "COLORTERM", "NO_COLOR", "TZ")
_ROOMY = {
    "memory": ("8Gi", "4Gi"),
    "pids": ("4096",),
    "cpus": (str(os.cpu_count()),),
    "disk": ("20Gi",),
}
"""A build needs more than the usual defaults. Each limit is the first here that the node allows."""


class Request(NamedTuple):
    """These are the arguments of `code`, apart from what they say of the spec."""

    config: str | None
    spec_file: str | None
    harness: str
    arguments: tuple[str, ...]
    allow_mirrors: bool
    unguard: tuple[str, ...]
    no_review: bool
    remember: bool
    fresh: bool
    install: bool


def run(flags: SpecFlags, request: Request) -> int:
    """Returns the harness's exit status."""
    project = Path(flags.spec.workspace or ".").resolve()
    if not project.is_dir():
        raise InvalidInputError(f"{quoted(project)} is not a directory", field="workspace")
    own = {"unguard": request.unguard} if request.unguard else {}
    given = merged(decode(ProjectSettings, own), flags.spec)
    given = replace(given, allow_mirrors=request.allow_mirrors or None)
    if request.no_review:
        if given.review:
            raise InvalidInputError("contradicts --review; give one of them", source="--no-review")
        given = replace(given, review=False)
    settings.require_mounts_exist(project, remembered := settings.read(project))
    wanted, own_files = merged(remembered, given), _own_files(request)
    settings.require_out_of_reach(project, merged(Spec(), wanted), own_files)

    with unwinding_at_signals(), tempfile.TemporaryDirectory(prefix="nodeagent-") as scratch:
        setup, network = Setup(project, Path(scratch)), Network()
        for file in own_files:
            setup.protect_way_to(file)
        for rule in wanted.egress or ():
            if rule.allow:
                network.allow(rule.allow)
        harness = HARNESSES[request.harness](setup, request.arguments)
        secrets = harness.bring_key(network)
        harness.command = installs.bring(
            harness, install=request.install, has_image=bool(wanted.image)
        )
        tools = mirrors.bring(setup, network)
        spec = _spec_for(harness, wanted, tools)
        identity: dict[str, Any] = {
            "agent": flags.identity["agent"] or _AGENT,
            "session": flags.identity["session"] or f"{harness.name}-{settings.name_of(project)}",
        }
        private = PrivateNode(request.config, {"secrets": secrets, "network": network.config()})
        with Client(FoundNode((private.address,), private)) as node:
            before = {} if spec.review else runnable.find(project)
            with node.launch(spec=_with_room(node, spec, identity), **identity) as sandbox:
                if request.remember:
                    settings.remember(project, given)
                installs.require_node(harness, sandbox)
                _prepare_home(sandbox, harness, identity)
                reports.introduce(harness, spec, sandbox.info(), tools)
                status = _converse(node, sandbox, harness, request)
            ended = sandbox.info()
            if spec.review:
                tell_of_held_changes(node, sandbox.id)
    reports.tell_of_tokens(spec, ended)
    if not spec.review:
        reports.warn_of(runnable.since(before, project, setup.protect))
    reports.offer_rules(harness, spec, [each for each in ended.egress if not each.allowed], tools)
    return status


def _own_files(request: Request) -> list[Path]:
    """Returns what the next run's node is made from, any of which may lie in the project."""
    files = (request.config, request.spec_file, sys.prefix, os.path.dirname(nodeagent.__file__))
    return [Path(each).absolute() for each in files if each]


def _spec_for(harness: Harness, wanted: ProjectSettings, tools: dict[str, str]) -> Spec:
    setup = harness.setup
    setup.env |= {name: os.environ[name] for name in _TERMINAL_VARIABLES if name in os.environ}
    if wanted.allow_mirrors:
        setup.hosts += tools
    harness.bring_settings()
    if not wanted.image:  # The host's programs would not run on an image's libraries.
        toolchains.bring(setup)
    repository.guard(setup, wanted.unguard or ())
    hide = [*map(WorkspaceGlob.of, setup.hide)]
    replaced = (Path(at) for at in setup.mounts if Path(at).is_relative_to(setup.project))
    ignored = [WorkspaceGlob.of(str(each.relative_to(setup.project))) for each in replaced]
    git.bring_identity(setup, [*hide, *ignored, *(wanted.hide or ())])
    defaults = {
        "same_path": True,
        "labels": {"code": harness.name},
        "env": setup.env,
        "mounts": [{"path": path, "at": at} for at, path in setup.mounts.items()],
        "hide": hide,
        "protect": [*map(WorkspaceGlob.of, setup.protect)],
        "egress": [{"allow": host} for host in dict.fromkeys(setup.hosts)],
        "credentials": setup.credentials,
    }
    spec = merged(decode(Spec, defaults), wanted)
    # The user's own rules go first, so that one which denies or restricts a host has its effect.
    rules = (*dict.fromkeys((*(wanted.egress or ()), *(spec.egress or ()))),)
    return replace(spec, egress=rules, workspace=HostPath(setup.project))


def _with_room(node: Client, spec: Spec, identity: dict[str, Any]) -> Spec:
    """Raises the limits that the user has not given, as far as the node and any policy allow."""
    for name, values in _ROOMY.items():
        for value in values if getattr(spec.limits, name) is None else ():
            roomy = replace(spec, limits=merged(spec.limits, decode(Limits, {name: value})))
            with contextlib.suppress(RefusedError, HostError):
                node.plan(spec=Spec(limits=roomy.limits), **identity)
                spec = roomy
                break
    return spec


def _prepare_home(sandbox: Sandbox, harness: Harness, identity: dict[str, Any]) -> None:
    try:
        for path, content in harness.setup.home_files.items():
            sandbox.files.write(f"~/{path}", content)
        harness.seed(sandbox)
    except NodeagentError as error:  # An earlier agent may have left anything in the way.
        reset = "nodeagent session rm --agent {agent} --session {session}".format(**identity)
        raise HostError(f"{error}; to start from an empty home, run `{reset}`") from None


def _converse(node: Client, sandbox: Sandbox, harness: Harness, request: Request) -> int:
    resumes = not (request.fresh or request.arguments)
    command = [*harness.command, *harness.arguments(sandbox, request.arguments, resumes=resumes)]
    console = Console(interactive=True, terminal=sys.stdin.isatty() and sys.stdout.isatty())
    events = sandbox.stream(command, stdin=console.input(), terminal=console.size)
    return follow(node, events, console, False, sandbox.id).exit_code
