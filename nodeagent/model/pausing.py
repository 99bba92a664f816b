"""Lets a thread be paused in the middle of work that grows with its input.

Python runs one thread at a time, so a busy one slows every other. Loops over a caller's input call
`checkpoint`, which does nothing unless whoever started the work has set a hook.
"""

from collections.abc import Callable
from contextvars import ContextVar

hook: ContextVar[Callable[[], None] | None] = ContextVar("checkpoint_hook", default=None)


def checkpoint() -> None:
    """It may sleep, so hold no lock here."""
    if pause := hook.get():
        pause()
