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


def print_table(headings: Sequence[str] | None, rows: Iterable[Sequence[str]]) -> None:
    # Loaded here, because `run` should not pay for it.
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(*headings or (), box=None, pad_edge=False, show_header=bool(headings))
    for row in rows:
        table.add_row(*map(Text, row))  # As Text, so that no one's words are read as markup.
    console = Console(width=_NEVER_WRAP)
    with console.capture() as captured:
        console.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))
