"""The `image` commands, for the root filesystems that a node has."""

import contextlib
import sys
from collections.abc import Callable, Iterator

import click

from nodeagent.cli.context import Options, json_flag, pass_options, print_json, say, show_listing
from nodeagent.cli.tables import age_of, print_table
from nodeagent.model.images import ImageInfo, ImportProgress
from nodeagent.model.units import rounded_size


@click.group()
def image() -> None:
    """Import, list and remove images.

    \b
    Example:
      docker save -o python.tar python:3.13 && nodeagent image import python.tar python-3.13
    """


@image.command("import")
@json_flag
@click.argument("file", type=click.Path())
@click.argument("name")
@pass_options
def import_(options: Options, file: str, name: str, as_json: bool) -> None:
    """Check and unpack an OCI or `docker save` archive.

    \b
    Example:
      nodeagent image import python.tar python-3.13
    """
    with options.connect(may_start=True) as node, _showing_progress() as show:
        imported = node.import_image(file, name, show)
    print_json(imported) if as_json else click.echo(imported.digest)


@image.command()
@json_flag
@pass_options
def ls(options: Options, as_json: bool) -> None:
    """List images.

    \b
    Example:
      nodeagent image ls
    """

    def show(found: list[ImageInfo]) -> None:
        rows = (
            (i.name, i.digest[:19], rounded_size(i.size_bytes), age_of(i.imported)) for i in found
        )
        print_table(("NAME", "DIGEST", "SIZE", "IMPORTED"), rows)

    with options.connect(may_start=True) as node:
        show_listing(node.images, print_json if as_json else show)


@image.command()
@click.argument("name")
@pass_options
def rm(options: Options, name: str) -> None:
    """Remove an image that no sandbox uses.

    \b
    Example:
      nodeagent image rm python-3.13
    """
    with options.connect(may_start=True) as node:
        node.delete_image(name)


@contextlib.contextmanager
def _showing_progress() -> Iterator[Callable[[ImportProgress], None]]:
    """Shows progress in one line on a terminal, and elsewhere in a line for each quarter."""
    is_terminal, shown = sys.stderr.isatty(), [""]

    def show(progress: ImportProgress) -> None:
        percent = 100 * progress.done_bytes // max(progress.total_bytes, 1)
        percent -= 0 if is_terminal else percent % 25
        line = f"{progress.step} {rounded_size(progress.total_bytes)}: {percent}%"
        if line != shown[0]:
            say(line.ljust(30 * is_terminal), end="\r" if is_terminal else "\n")
            shown[0] = line

    try:
        yield show
    finally:
        click.echo(err=True, nl=is_terminal)
