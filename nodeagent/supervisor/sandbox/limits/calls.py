"""Counts and bounds the calls that are under way in one sandbox."""

import contextlib
import enum
from collections import Counter
from collections.abc import Iterator

from nodeagent.model.errors import LimitError

MAX_CALLS = 512
"""Of all kinds together. Each holds at most three of the supervisor's descriptors."""
MAX_COPIES = 128
"""Each also holds a thread."""


class CallKind(enum.Enum):
    """These are the kinds of call that enter a sandbox."""

    EXEC = enum.auto()
    COPY = enum.auto()
    PORT_FORWARD = enum.auto()
    DIFF = enum.auto()
    SAVE = enum.auto()
    """The packers' slots bound these, so other calls cannot keep a drain from saving a sandbox."""
    WAIT = enum.auto()
    """A turn waits for its caller, as for an approval. A sandbox has only one turn."""


class OpenCalls:
    """This counts a call from before its audit row is written until it has let go of everything."""

    def __init__(self, whose: str = "the sandbox") -> None:
        self._whose = whose
        self.open = Counter[CallKind]()
        self.begun = 0

    @contextlib.contextmanager
    def one_more(self, kind: CallKind) -> Iterator[None]:
        if kind is CallKind.COPY and self.open[kind] >= MAX_COPIES:
            raise LimitError(f"{self._whose} is at its limit of {MAX_COPIES} copies at once")
        if kind not in (CallKind.SAVE, CallKind.WAIT) and self.open.total() >= MAX_CALLS:
            raise LimitError(
                f"the sandbox is at its limit of {MAX_CALLS} execs, copies and forwarded "
                "connections at once"
            )
        self.begun += 1
        self.open[kind] += 1
        try:
            yield
        finally:
            self.open[kind] -= 1
