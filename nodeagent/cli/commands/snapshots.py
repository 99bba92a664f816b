"""The commands that save a sandbox's files: `snapshot` and `hibernate`."""

import sys

import click

from nodeagent.cli.context import (
    Options,
    id_argument,
    json_flag,
    pass_options,
    print_json,
    sandbox_json,
    say,
    show_listing,
)
from nodeagent.cli.display.diffs import change_line, print_patch
from nodeagent.cli.display.tables import age_of, print_table, time_until
from nodeagent.model.snapshots import SnapshotInfo
from nodeagent.model.units import rounded_size

keep_flag = click.option("--keep", metavar="TIME", help="Remove it after this long, like 7d.")


@click.group()
def snapshot() -> None:
    """Save a sandbox's files, and start any number of others from them.

    \b
    Examples:
      nodeagent snapshot create 3f2a9c1b7d40 base
      nodeagent run --snapshot base -- make test
    """


@snapshot.command()
@keep_flag
@json_flag
@id_argument
@click.argument("name")
@pass_options
def create(options: Options, sandbox_id: str, name: str, keep: str | None, as_json: bool) -> None:
    """Save a live sandbox's temporary workspace and home, and what it changed in its image.

    \b
    Example:
      nodeagent snapshot create 3f2a9c1b7d40 base --keep 7d
    """
    with options.connect(may_start=False) as node:
        info = node.sandbox(sandbox_id).snapshot(name, keep=keep)
    if not info.has_workspace:
        say(f"it leaves out the workspace of {info.agent}; for that, see `workspace snapshot`")
    if as_json:
        print_json(info)


@snapshot.command()
@click.option("--agent", metavar="NAME", default="", help="Only those taken from this agent.")
@json_flag
@pass_options
def ls(options: Options, agent: str, as_json: bool) -> None:
    """List snapshots.

    \b
    Example:
      nodeagent snapshot ls
    """

    def row(each: SnapshotInfo) -> tuple[str, ...]:
        owners = each.team or "-", each.agent or "-"
        times = age_of(each.created), time_until(each.expires) if each.expires else "-"
        return each.name, *owners, each.image or "-", rounded_size(each.size_bytes), *times

    def show(found: list[SnapshotInfo]) -> None:
        if as_json:
            print_json(found)
        else:
            headings = ("NAME", "TEAM", "AGENT", "IMAGE", "SIZE", "AGE", "EXPIRES")
            print_table(headings, map(row, found), unless_empty="TEAM")

    with options.connect(may_start=True) as node:
        show_listing(lambda: node.snapshots(agent), show)


@snapshot.command()
@click.option("-p", "--patch", is_flag=True, help="Print a patch, which `git apply` takes.")
@json_flag
@id_argument
@click.argument("path", default="")
@pass_options
def diff(options: Options, sandbox_id: str, path: str, patch: bool, as_json: bool) -> None:
    """Show what a live sandbox has added (A), modified (M) and deleted (D) since its launch.

    With PATH it shows only what lies there, and a patch's names are relative to that.

    \b
    Examples:
      nodeagent snapshot diff 3f2a9c1b7d40
      nodeagent snapshot diff --patch 3f2a9c1b7d40 . | git apply
    """
    if patch and as_json:
        raise click.UsageError("a patch is not JSON; keep one flag", click.get_current_context())
    with options.connect(may_start=False) as node:
        sandbox = node.sandbox(sandbox_id)
        if patch:
            print_patch(sandbox.patch(path, binary=not sys.stdout.isatty()))
        elif as_json:
            print_json(sandbox.diff(path))
        else:
            click.echo("".join(f"{change_line(each)}\n" for each in sandbox.diff(path)), nl=False)


@snapshot.command()
@click.option("--agent", metavar="NAME", default="", help="The one taken from this agent.")
@click.option("--team", metavar="NAME", default="", help="The one of this team.")
@click.argument("name")
@pass_options
def rm(options: Options, name: str, agent: str, team: str) -> None:
    """Remove a snapshot. The flags are needed only if several owners have its name.

    \b
    Example:
      nodeagent snapshot rm base
    """
    with options.connect(may_start=True) as node:
        node.delete_snapshot(name, agent=agent, team=team)


@click.command()
@json_flag
@id_argument
@pass_options
def hibernate(options: Options, sandbox_id: str, as_json: bool) -> None:
    """Save a sandbox's files and release it, until the next call wakes it.

    It must have been launched with --hibernate. Its processes do not survive: when it wakes, its
    own command runs again.

    \b
    Example:
      nodeagent hibernate 3f2a9c1b7d40
    """
    with options.connect(may_start=False) as node:
        info = node.sandbox(sandbox_id).hibernate()
    if as_json:
        print_json(sandbox_json(info))
