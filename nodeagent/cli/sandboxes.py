"""The commands about sandboxes that already exist."""

import os
import re
import shlex
from concurrent.futures import ThreadPoolExecutor

import click

from nodeagent.cli.console import write_output
from nodeagent.cli.context import (
    Options,
    complete_id,
    id_argument,
    json_flag,
    pass_options,
    print_json,
    sandbox_json,
    say,
    show_listing,
)
from nodeagent.cli.tables import age_of, print_table
from nodeagent.model.errors import NodeagentError, printable
from nodeagent.model.status import Output, SandboxInfo
from nodeagent.model.units import Size

_COMMAND_WIDTH = 50


@click.command()
@click.option("-a", "--all", "with_ended", is_flag=True, help="Include those that have ended.")
@json_flag
@pass_options
def ls(options: Options, with_ended: bool, as_json: bool) -> None:
    """List sandboxes.

    \b
    Examples:
      nodeagent ls
      nodeagent ls --all --json
    """

    def show(found: list[SandboxInfo]) -> None:
        if as_json:
            print_json([sandbox_json(info) for info in found])
        else:
            headings = ("ID", "TEAM", "AGENT", "STATE", "AGE", "MEMORY", "COMMAND")
            print_table(headings, map(_row, found), unless_empty="TEAM")

    with options.connect(may_start=False) as node:
        show_listing(lambda: node.sandboxes(all=with_ended), show)


def _row(info: SandboxInfo) -> tuple[str, ...]:
    state = f"{info.outcome.reason} ({info.outcome.exit_code})" if info.outcome else info.state
    capped = "memory" not in info.isolation.not_enforced
    memory = str(Size(info.limits.memory_bytes)) if capped else "not enforced"
    command = printable(shlex.join(info.command))
    if len(command) > _COMMAND_WIDTH:
        command = command[: _COMMAND_WIDTH - 3] + "..."
    return (
        info.id,
        info.team or "-",
        info.agent or "-",
        state,
        age_of(info.created),
        memory,
        command or "-",
    )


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
@click.option("-f", "--follow", is_flag=True, help="Go on until the sandbox ends.")
@id_argument
@pass_options
def logs(options: Options, sandbox_id: str, follow: bool) -> None:
    """Print the output of a sandbox's command. Leaving does not stop it.

    \b
    Example:
      nodeagent logs -f 3f2a9c1b7d40
    """
    expected = 0
    with options.connect(may_start=False) as node:
        for event in node.sandbox(sandbox_id).attach(follow=follow):
            if isinstance(event, Output):
                if event.offset > expected:
                    say(f"{event.offset - expected:,} bytes of output are no longer kept")
                write_output(event)
                expected = event.offset + len(event.data)
            elif follow and isinstance(event, SandboxInfo) and (end := event.outcome):
                say(f"{end.message or end.reason} (exit status {end.exit_code})")


@click.command()
@click.option(
    "--grace",
    type=click.FloatRange(0, 3600),
    metavar="SECONDS",
    help="How long between SIGTERM and SIGKILL; 5 unless given.",
)
@json_flag
@click.argument("ids", metavar="ID...", nargs=-1, required=True, shell_complete=complete_id)
@pass_options
def stop(options: Options, ids: tuple[str, ...], grace: float | None, as_json: bool) -> int:
    """Stop sandboxes, and wait until nothing of them is left.

    \b
    Examples:
      nodeagent stop 3f2a9c1b7d40
      nodeagent stop --grace 0 3f2a9c1b7d40 88c01e5aa2f3
    """
    stopped = []
    with options.connect(may_start=False) as node, ThreadPoolExecutor(64) as pool:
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
    """Let a paused sandbox go on.

    \b
    Example:
      nodeagent unpause 3f2a9c1b7d40
    """
    with options.connect(may_start=False) as node:
        node.sandbox(sandbox_id).unpause()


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
