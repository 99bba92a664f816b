"""Prints tables and ages for people to read."""

from collections.abc import Iterable, Sequence
from datetime import UTC, datetime

_NEVER_WRAP = 10_000


def age_of(moment: datetime) -> str:
    seconds = max(int((datetime.now(UTC) - moment).total_seconds()), 0)
    units = (("d", 86400), ("h", 3600), ("m", 60))
    return next(
        (f"{seconds // size}{unit}" for unit, size in units if seconds >= size), f"{seconds}s"
    )


def print_table(
    headings: Sequence[str] | None, rows: Iterable[Sequence[str]], unless_empty: str = ""
) -> None:
    """`unless_empty` is the heading of a column to leave out if each of its cells is a dash."""
    # Loaded here, because `run` should not pay for it.
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    if headings and unless_empty:
        rows, at = [*rows], headings.index(unless_empty)
        if all(row[at] == "-" for row in rows):
            headings, *rows = ([*row[:at], *row[at + 1 :]] for row in (headings, *rows))
    table = Table(*headings or (), box=None, pad_edge=False, show_header=bool(headings))
    for row in rows:
        table.add_row(*map(Text, row))  # As Text, so that no one's words are read as markup.
    console = Console(width=_NEVER_WRAP)
    with console.capture() as captured:
        console.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))
