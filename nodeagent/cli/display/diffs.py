"""Prints changed paths and patches. A sandbox chose their text, which must not drive a terminal."""

import sys

import click

from nodeagent.model.changes import HeldChange
from nodeagent.model.errors import printable
from nodeagent.model.files import Change, ChangeKind, FileKind

_LETTERS = {ChangeKind.ADDED: "A", ChangeKind.MODIFIED: "M", ChangeKind.DELETED: "D"}


def change_line(each: Change | HeldChange) -> str:
    slash = "/" * (each.kind is FileKind.DIRECTORY)
    return f"{_LETTERS.get(each.change, '?')} {printable(each.path)}{slash}"


def print_patch(patch: bytes) -> None:
    if sys.stdout.isatty():
        lines = patch.decode(errors="backslashreplace").expandtabs().split("\n")
        patch = "\n".join(map(printable, lines)).encode()
    click.echo(patch, nl=False)
