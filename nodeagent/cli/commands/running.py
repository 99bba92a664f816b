"""The `run` and `exec` commands, which start a command and follow it to its end."""

import contextlib
import functools
from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import click
from msgspec.structs import asdict, replace

from nodeagent.cli.console import Console
from nodeagent.cli.context import (
    Options,
    id_argument,
    json_flag,
    pass_options,
    print_json,
    request_id_flag,
    sandbox_json,
    say,
    split_setting,
    wait_for_room_flag,
)
from nodeagent.cli.spec_flags import SpecFlags, spec_flags
from nodeagent.model.status import ExecStarted, Output, ProcessInfo, Reason, SandboxInfo, Verdict

if TYPE_CHECKING:
    from nodeagent.client.blocking import Client
    from nodeagent.client.results import Result, StreamEvent

_interactive = click.option("-i", "--interactive", is_flag=True, help="Pass standard input on.")
_terminal = click.option("-t", "--tty", is_flag=True, help="Run it on a terminal.")
command_argument = click.argument("command", nargs=-1, metavar="-- CMD...")
FLAGS_COME_FIRST = {"allow_interspersed_args": False}


@click.command(context_settings=FLAGS_COME_FIRST)
@spec_flags
@_interactive
@_terminal
@click.option("-d", "--detach", is_flag=True, help="Print the id and return. Needs a running node.")
@wait_for_room_flag
@request_id_flag
@json_flag
@command_argument
@pass_options
def run(
    options: Options,
    flags: SpecFlags,
    command: tuple[str, ...],
    interactive: bool,
    tty: bool,
    detach: bool,
    wait_for_room: float,
    request_id: str,
    as_json: bool,
) -> int:
    """Run a command in a new sandbox, which ends with it.

    The exit status is the command's own; 128+N for signal N; 124 for a timeout; 125 if nodeagent
    refused or failed; 126 and 127 as in a shell.

    \b
    Examples:
      nodeagent run -- python3 -c 'print(6 * 7)'
      nodeagent run -it --workspace ~/repo -- bash
      nodeagent run --allow api.example.com -- curl https://api.example.com/
      nodeagent run -f sandbox.yaml --memory 512Mi --timeout 5m --json -- make test
      nodeagent run --wait-for-room 10m -- make test
      nodeagent run -d      # an idle sandbox, for exec and cp
    """
    if detach and interactive:
        raise click.UsageError("-d leaves no one to give input; use `exec -i` afterwards")
    if request_id and not detach:
        raise click.UsageError("--request-id needs -d, since a run ends when its caller leaves")
    if not (
        command or detach or flags.spec.image or flags.spec.snapshot or flags.identity["agent"]
    ):
        raise click.UsageError("name a command after --", click.get_current_context())
    console = Console(interactive=interactive, terminal=tty)
    spec = replace(flags.spec, env=console.env | flags.spec.env)
    placing: dict[str, Any] = {
        **flags.identity,
        "terminal": console.size,
        "wait_for_room": wait_for_room,
    }
    with options.connect(may_start=not detach, must_stay=detach) as node:
        if detach:
            sandbox = node.launch(command, spec, request_id=request_id, **placing)
            return _report_detached(sandbox.info(), as_json)
        events = node.stream(command, spec, stdin=console.input(), **placing)
        result = follow(node, events, console, as_json)
        _tell_of_denials(console, result.id)
        if spec.review:
            from nodeagent.cli.commands.changes import tell_of_held_changes

            tell_of_held_changes(node, result.id)
        return result.exit_code


class _ExecCommand(click.Command):
    """This parses the arguments of `exec`, whose flags may also follow the sandbox's id."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Lets flags and `--` follow the id, while a command's own flags stay its own."""
        command = self.make_parser(ctx).parse_args(list(args))[0].get("command")
        if isinstance(command, tuple) and command and command[0].startswith("-"):
            ctx.allow_interspersed_args = True
        return super().parse_args(ctx, args)


@click.command("exec", cls=_ExecCommand, context_settings=FLAGS_COME_FIRST)
@_interactive
@_terminal
@click.option("-d", "--detach", is_flag=True, help="Run it in the background, and print its id.")
@click.option("--shell", is_flag=True, help="CMD is one command line, for bash or else sh.")
@click.option("-e", "--env", metavar="K=V", multiple=True, help="Set a variable. Repeats.")
@click.option("-w", "--workdir", metavar="DIR", help="Run it here, not in the sandbox's cwd.")
@click.option("--timeout", metavar="TIME", help="Kill it after this long, like 30s.")
@json_flag
@id_argument
@command_argument
@pass_options
def exec_(
    options: Options,
    sandbox_id: str,
    command: tuple[str, ...],
    interactive: bool,
    tty: bool,
    detach: bool,
    shell: bool,
    env: tuple[str, ...],
    workdir: str | None,
    timeout: str | None,
    as_json: bool,
) -> int:
    """Run a command in a live sandbox. The exit status is as for `run`.

    \b
    Examples:
      nodeagent exec 3f2a9c1b7d40 -- git status
      nodeagent exec -it 3f2a9c1b7d40 -- bash
      nodeagent exec --shell 3f2a9c1b7d40 'make test | tail'
      nodeagent exec -d 3f2a9c1b7d40 -- npm run dev      # see `ps`, `attach` and `kill`
    """
    from nodeagent.client.calls import shell_command

    if shell and len(command) != 1:
        raise click.UsageError("--shell takes one command line; quote it")
    words = shell_command(command[0]) if shell else command
    console = Console(interactive=interactive, terminal=tty)
    variables = console.env | dict(map(split_setting, env))
    with options.connect(may_start=False) as node:
        sandbox = node.sandbox(sandbox_id)
        how: dict[str, Any] = {
            "env": variables,
            "cwd": workdir,
            "timeout": timeout,
            "terminal": console.size,
        }
        if detach:
            process = sandbox.spawn(words, no_input=not (interactive or tty), **how)
            return _report_spawned(process.info(), as_json)
        events = sandbox.stream(words, stdin=console.input(), **how)
        result = follow(node, events, console, as_json, sandbox_id)
        _tell_of_denials(console, sandbox_id)
        return result.exit_code


def _tell_of_denials(console: Console, sandbox_id: str) -> None:
    for words in console.denials:
        say(words)
    if console.denials:
        say(f"for rules that would allow them, run `nodeagent policy suggest {sandbox_id}`")


def _report_detached(info: SandboxInfo, as_json: bool) -> int:
    for warning in info.warnings:
        say(f"warning: {warning}")
    if as_json:
        print_json(sandbox_json(info))
    return _report_start(info, as_json)


def _report_spawned(info: ProcessInfo, as_json: bool) -> int:
    if as_json:
        print_json(info)
    return _report_start(info, as_json)


def _report_start(info: SandboxInfo | ProcessInfo, as_json: bool) -> int:
    if info.outcome and info.outcome.reason is Reason.FAILED_TO_START:
        say(info.outcome.message)
        return info.outcome.exit_code
    if not as_json:
        click.echo(info.id)
    return 0


def follow(
    node: "Client",
    events: Generator["StreamEvent", None, None],
    console: Console,
    as_json: bool,
    sandbox_id: str = "",
) -> "Result":
    """Joins the command to the console until it ends, and says why if it did not simply exit."""
    from nodeagent.client.results import MAX_OUTPUT, Collector

    collector = Collector(MAX_OUTPUT if as_json else 0, sandbox_id)
    with console, contextlib.closing(events):
        started = next(events)
        if isinstance(started, SandboxInfo):
            for warning in started.warnings:
                say(f"warning: {warning}")
            console.attach(node.sandbox(started.id).signal)
        elif isinstance(started, ExecStarted):
            send = node.sandbox(sandbox_id).signal
            console.attach(functools.partial(send, exec_id=started.exec_id))
        for event in events:
            collector.add(event)
            if isinstance(event, Verdict) or (isinstance(event, Output) and not as_json):
                console.show(event)
    result = collector.result()
    if result.reason not in (Reason.EXITED, Reason.SIGNALED):
        say(result.message or f"the command ended (reason: {result.reason})")
    elif result.usage and result.usage.oom_kills:
        say(f"the kernel killed {result.usage.oom_kills} of the sandbox's processes for memory")
    if as_json:
        stdout, stderr = (data.decode(errors="replace") for data in (result.stdout, result.stderr))
        print_json(asdict(result) | {"stdout": stdout, "stderr": stderr})
    return result
