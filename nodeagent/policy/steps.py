"""Work that grows with the rules is written as a generator, which yields between short steps.

The proxy serves other sandboxes between the steps. Any other caller runs them all with `finish`.
"""

from collections.abc import Generator
from typing import TypeVar

from nodeagent.model.pausing import checkpoint

T = TypeVar("T")

Steps = Generator[None, None, T]


def finish(steps: Steps[T]) -> T:
    try:
        while True:
            next(steps)
            checkpoint()
    except StopIteration as end:
        result: T = end.value
        return result


class OverBudgetError(Exception):
    """The work has taken more steps than its budget has."""


class Budget:
    """A budget counts steps, and not time, so that the same input always has the same outcome."""

    def __init__(self, steps: int) -> None:
        self._left = steps

    def spend(self, steps: int) -> None:
        checkpoint()
        self._left -= steps
        if self._left < 0:
            raise OverBudgetError
