"""The `changes` commands, for what sandboxes with --review have written."""

import contextlib
import os
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from nodeagent.cli.context import Options, json_flag, pass_options, plain, print_json, say
from nodeagent.cli.display.diffs import change_line, print_patch
from nodeagent.cli.display.tables import age_of
from nodeagent.model.changes import HeldChange, HeldChangesInfo
from nodeagent.model.errors import ConflictError, NodeagentError, NotFoundError, printable

if TYPE_CHECKING:
    from nodeagent.client.blocking import Changes, Client

_SHOWN = 20

_id_argument = click.argument("sandbox_id", metavar="ID")
_paths_argument = click.argument(
    "paths", metavar="[PATH]...", nargs=-1, type=click.Path(readable=False)
)


@click.group()
def changes() -> None:
    """Review, apply or discard what sandboxes with --review have written.

    \b
    Examples:
      nodeagent run --workspace . --review -- make fix
      nodeagent changes diff 3f2a9c1b7d40
      nodeagent changes apply 3f2a9c1b7d40
    """


@changes.command()
@json_flag
@click.argument("sandbox_id", metavar="[ID]", required=False)
@pass_options
def ls(options: Options, sandbox_id: str | None, as_json: bool) -> None:
    """List the paths that were added (A), modified (M) and deleted (D), and are still held.

    Without ID it shows the first few for each sandbox.

    \b
    Examples:
      nodeagent changes ls
      nodeagent changes ls 3f2a9c1b7d40
    """
    listings: list[tuple[HeldChangesInfo, list[HeldChange] | None]] = []
    with options.connect(may_start=True) as node:
        for info in (
            node.held_changes() if sandbox_id is None else [node.changes(sandbox_id).info()]
        ):
            try:
                listings.append((info, node.changes(info.id).list()))
            except NodeagentError as error:
                if sandbox_id is not None:
                    raise
                say(f"{info.id}: {error}")
                listings.append((info, None))
    if as_json:
        print_json([plain(info) | {"changes": found} for info, found in listings])
        return
    for info, found in listings:
        notes = [f"agent {info.agent}" * bool(info.agent), f"{age_of(info.updated)} old"]
        about = ", ".join(filter(None, [*notes, "in use" * info.in_use]))
        click.echo(f"{info.id} {printable(info.workspace)} ({about})")
        shown = (found or []) if sandbox_id else _most_telling(found or [])
        click.echo("".join(f"  {_line(each)}\n" for each in shown), nl=False)
        if more := len(found or ()) - len(shown):
            click.echo(f"  and {more:,} more; see `nodeagent changes ls {info.id}`")


def _most_telling(found: list[HeldChange]) -> list[HeldChange]:
    """A commit changes many of git's own files, which must not crowd out the rest."""

    def rank(each: HeldChange) -> tuple[bool, bool]:
        return not (each.runs_on_host or each.conflict), each.path.partition("/")[0] == ".git"

    return sorted(sorted(found, key=rank)[:_SHOWN], key=lambda each: each.path)


def _line(each: HeldChange) -> str:
    notes = ["changed on the host too"] * each.conflict
    notes += [f"runs on the host: {each.runs_on_host}"] * bool(each.runs_on_host)
    return change_line(each) + "".join(f"  [{note}]" for note in notes)


@changes.command()
@json_flag
@_id_argument
@_paths_argument
@pass_options
def diff(options: Options, sandbox_id: str, paths: tuple[str, ...], as_json: bool) -> None:
    """Print held changes as a patch in git's format, or with --json as a list of paths.

    Each PATH starts at the top of the workspace, as `changes ls` shows it, or is absolute.

    \b
    Examples:
      nodeagent changes diff 3f2a9c1b7d40
      nodeagent changes diff 3f2a9c1b7d40 src
    """
    with options.connect(may_start=True) as node:
        held = node.changes(sandbox_id)
        relative = _from_the_top(paths, held)
        if as_json:
            print_json(held.list(relative))
        else:
            print_patch(patch := held.patch(relative, binary=not sys.stdout.isatty()))
            if not patch:
                say("no file's content has changed there; see `nodeagent changes ls`")


@changes.command()
@click.option("--skip-conflicts", is_flag=True, help="Leave held what the host has changed too.")
@click.option("--overwrite", is_flag=True, help="Replace what the host has changed too.")
@click.option("-y", "--yes", is_flag=True, help="Do not ask about files that the host would run.")
@json_flag
@_id_argument
@_paths_argument
@pass_options
def apply(
    options: Options,
    sandbox_id: str,
    paths: tuple[str, ...],
    skip_conflicts: bool,
    overwrite: bool,
    yes: bool,
    as_json: bool,
) -> None:
    """Make held changes in the workspace: all of them, or those at each PATH.

    If the host has changed one of those paths too, nothing is applied. It points out each file that
    the host would run unasked, and on a terminal it then asks whether to go on.

    \b
    Examples:
      nodeagent changes apply 3f2a9c1b7d40
      nodeagent changes apply 3f2a9c1b7d40 src README.md
    """
    if skip_conflicts and overwrite:
        raise click.UsageError("give --skip-conflicts or --overwrite", click.get_current_context())
    conflicts = "skip" if skip_conflicts else "overwrite" if overwrite else "refuse"
    with options.connect(may_start=True) as node:
        held = node.changes(sandbox_id)
        relative = _from_the_top(paths, held)
        wanted = held.list(relative)
        if _point_out(wanted) and not yes and sys.stdin.isatty():
            click.confirm("Apply these too?", abort=True, err=True)
        try:
            applied = held.apply(relative, conflicts=conflicts)
        except ConflictError as error:
            error.message += "; name other paths, or give --skip-conflicts or --overwrite"
            raise
    if as_json:
        print_json(applied)
        return
    click.echo("".join(f"{change_line(each)}\n" for each in applied), nl=False)
    for each in (each for each in wanted if each.conflict and skip_conflicts):
        say(f"{each.path} changed on the host too, and is still held")
        if each.path == ".git/index":
            say("run `git reset`, or your next commit will undo the sandbox's commits")


@changes.command()
@_id_argument
@pass_options
def discard(options: Options, sandbox_id: str) -> None:
    """Erase held changes. The workspace stays as it is.

    \b
    Example:
      nodeagent changes discard 3f2a9c1b7d40
    """
    with options.connect(may_start=True) as node:
        node.changes(sandbox_id).discard()


def _from_the_top(paths: Sequence[str], held: "Changes") -> list[str]:
    if not any(map(os.path.isabs, paths)):
        return [*paths]
    top = held.info().workspace
    return [os.path.relpath(each, top) if os.path.isabs(each) else each for each in paths]


def _point_out(found: Sequence[HeldChange]) -> bool:
    risky = [each for each in found if each.runs_on_host]
    for each in risky:
        say(f"warning: the host would run {each.path} unasked: {each.runs_on_host}")
    return bool(risky)


def tell_of_held_changes(node: "Client", sandbox_id: str) -> None:
    """Says what a sandbox that has just ended has left for review."""
    found = []
    with contextlib.suppress(NotFoundError):
        found = node.changes(sandbox_id).list()
    if not found:
        say("the workspace has no changes to review")
        return
    _point_out(found)
    count = f"{len(found):,} changes are" if len(found) > 1 else "1 change is"
    say(f"{count} held; see `nodeagent changes diff {sandbox_id}`, then `apply` or `discard`")
