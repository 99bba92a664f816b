"""The commands about sandboxes that already exist."""

import os
import re
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

import click

from nodeagent.cli.console import write_output
from nodeagent.cli.context import (
    Options,
    complete_id,
    id_argument,
    json_flag,
    label_filter,
    pass_options,
    print_json,
    sandbox_json,
    say,
    show_listing,
)
from nodeagent.cli.display.tables import age_of, print_table
from nodeagent.model.errors import NodeagentError, printable
from nodeagent.model.status import Output, SandboxInfo, State
from nodeagent.model.units import Size

_COLUMN_WIDTH = 50


@click.command()
@click.option("-a", "--all", "with_ended", is_flag=True, help="Include those that have ended.")
@label_filter
@json_flag
@pass_options
def ls(options: Options, with_ended: bool, labels: dict[str, str], as_json: bool) -> None:
    """List sandboxes.

    \b
    Examples:
      nodeagent ls
      nodeagent ls --all --label run=7 --json
    """

    def show(found: list[SandboxInfo]) -> None:
        if as_json:
            print_json([sandbox_json(info) for info in found])
        else:
            headings = ("ID", "TEAM", "AGENT", "STATE", "AGE", "MEMORY", "LABELS", "COMMAND")
            print_table(headings, map(_row, found), unless_empty="TEAM LABELS")

    with options.connect(may_start=False) as node:
        show_listing(lambda: node.sandboxes(all=with_ended, labels=labels), show)


def _row(info: SandboxInfo) -> tuple[str, ...]:
    end = info.outcome if info.state is State.ENDED else None
    capped = "memory" not in info.isolation.not_enforced
    return (
        info.id,
        info.team or "-",
        info.agent or "-",
        f"{end.reason} ({end.exit_code})" if end else info.state,
        age_of(info.created),
        str(Size(info.limits.memory_bytes)) if capped else "not enforced",
        _shortened(",".join(map("=".join, info.labels.items()))),
        command_words(info.command),
    )


def command_words(command: Sequence[str]) -> str:
    from nodeagent.client.calls import as_typed

    return _shortened(as_typed(command))


def _shortened(text: str) -> str:
    text = printable(text) or "-"
    return text if len(text) <= _COLUMN_WIDTH else text[: _COLUMN_WIDTH - 3] + "..."


@click.command()
@json_flag
@id_argument
@pass_options
def inspect(options: Options, sandbox_id: str, as_json: bool) -> None:
    """Show a sandbox's state, isolation, caps, usage and verdicts, always as JSON.

    \b
    Example:
      nodeagent inspect 3f2a9c1b7d40
    """
    with options.connect(may_start=False) as node:
        print_json(sandbox_json(node.sandbox(sandbox_id).info()))


@click.command()
@click.option("-f", "--follow", is_flag=True, help="Go on until it ends.")
@id_argument
@click.argument("process", required=False)
@pass_options
def logs(options: Options, sandbox_id: str, process: str | None, follow: bool) -> None:
    """Print the output of a sandbox's command, or of a background process. Leaving stops neither.

    \b
    Examples:
      nodeagent logs -f 3f2a9c1b7d40
      nodeagent logs 3f2a9c1b7d40 5e1f09ab
    """
    with options.connect(may_start=False) as node:
        sandbox = node.sandbox(sandbox_id)
        if process is None:
            last = print_output(sandbox.attach(follow=follow))
            end = last.outcome if isinstance(last, SandboxInfo) else None
        else:
            print_output((handle := sandbox.process(process)).output(follow=follow))
            end = handle.info().outcome
    if follow and end:
        say(f"{end.message or end.reason} (exit status {end.exit_code})")


def print_output(events: Iterable[object], expected: int = 0) -> object:
    """Prints the output among the events, tells of any gap in it, and returns the last event."""
    event = None
    for event in events:
        if isinstance(event, Output):
            if event.offset > expected:
                say(f"{event.offset - expected:,} bytes of output are no longer kept")
            write_output(event)
            expected = event.offset + len(event.data)
    return event


@click.command()
@click.option(
    "--grace",
    type=click.FloatRange(0, 3600),
    metavar="SECONDS",
    help="How long between SIGTERM and SIGKILL; 5 unless given.",
)
@json_flag
@label_filter
@click.argument("ids", metavar="[ID]...", nargs=-1, shell_complete=complete_id)
@pass_options
def stop(
    options: Options,
    ids: tuple[str, ...],
    labels: dict[str, str],
    grace: float | None,
    as_json: bool,
) -> int:
    """Stop sandboxes, and wait until nothing of them is left. A hibernated one is discarded.

    \b
    Examples:
      nodeagent stop 3f2a9c1b7d40
      nodeagent stop --grace 0 3f2a9c1b7d40 88c01e5aa2f3
      nodeagent stop --label run=7
    """
    if bool(ids) == bool(labels):
        raise click.UsageError("give either ids or --label", click.get_current_context())
    stopped = []
    with options.connect(may_start=False) as node, ThreadPoolExecutor(64) as pool:
        ids = ids or (*(each.id for each in node.sandboxes(labels=labels)),)
        if not ids:
            say("no sandbox has those labels")
        for stopping in [pool.submit(node.sandbox(each).stop, grace) for each in ids]:
            try:
                stopped.append(stopping.result())
            except NodeagentError as error:
                say(str(error))
    if as_json:
        print_json([sandbox_json(info) for info in stopped])
    else:
        click.echo("".join(f"{info.id}\n" for info in stopped), nl=False)
    return 0 if len(stopped) == len(ids) else 1


@click.command()
@id_argument
@pass_options
def pause(options: Options, sandbox_id: str) -> None:
    """Freeze every process of a sandbox. It keeps its memory, and its timeout runs on.

    \b
    Example:
      nodeagent pause 3f2a9c1b7d40
    """
    with options.connect(may_start=False) as node:
        node.sandbox(sandbox_id).pause()


@click.command()
@id_argument
@pass_options
def unpause(options: Options, sandbox_id: str) -> None:
    """Let a paused sandbox go on, or wake a hibernated one.

    \b
    Example:
      nodeagent unpause 3f2a9c1b7d40
    """
    with options.connect(may_start=False) as node:
        node.sandbox(sandbox_id).unpause()


@click.command("set-timeout")
@click.option("--awake", is_flag=True, help="Move the deadline of its awake_timeout instead.")
@json_flag
@id_argument
@click.argument("time")
@pass_options
def set_timeout(options: Options, sandbox_id: str, time: str, awake: bool, as_json: bool) -> None:
    """Move a sandbox's deadline, so that it ends TIME from now. Its agent's policy bounds that.

    \b
    Example:
      nodeagent set-timeout 3f2a9c1b7d40 1h
    """
    with options.connect(may_start=False) as node:
        info = node.sandbox(sandbox_id).set_timeout(time, awake=awake)
    if as_json:
        print_json(sandbox_json(info))


@click.command()
@click.argument("source", metavar="SRC", type=click.Path(readable=False))
@click.argument("destination", metavar="DST", type=click.Path(readable=False))
@pass_options
def cp(options: Options, source: str, destination: str) -> None:
    """Copy a file or a directory into or out of a live sandbox.

    One side is ID:PATH, where PATH starts at the working directory unless it is absolute or starts
    at ~. If DST is a directory the copy goes into it, and SRC/. copies a directory's content. As
    with `cp -a`, modes, times and links are kept, but owners and setuid bits are not.

    \b
    Examples:
      nodeagent cp job.py 3f2a9c1b7d40:
      nodeagent cp 3f2a9c1b7d40:results ./results
    """
    outward, inward = (
        None if os.path.splitdrive(side)[0] else re.fullmatch(r"(?s)([^/.:]+):(.*)", side)
        for side in (source, destination)  # On Windows, C: is a drive and not an id.
    )
    if "-" in (source, destination):
        raise click.UsageError("for a stream, use `exec -i`", click.get_current_context())
    if bool(outward) == bool(inward):
        raise click.UsageError("exactly one side must be ID:PATH", click.get_current_context())
    with options.connect(may_start=False) as node:
        if inward:
            node.sandbox(inward[1]).upload(source, inward[2] or ".")
        elif outward:
            node.sandbox(outward[1]).download(outward[2] or ".", destination)
