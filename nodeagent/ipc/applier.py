"""What the supervisor and the applier say to each other, as JSON."""

import enum
from collections.abc import Sequence
from typing import NamedTuple

APPLYING = "applying"
"""This file lies beside the upper layer while an apply may have left a file half made."""


class Job(enum.StrEnum):
    """These are the applier's jobs. The last two need the held changes to themselves."""

    LIST = "list"
    PATCH = "patch"
    SETTLE = "settle"
    APPLY = "apply"


class Conflicts(enum.StrEnum):
    """This says what an apply does with a path that the host has changed too."""

    REFUSE = "refuse"
    SKIP = "skip"
    OVERWRITE = "overwrite"


class Request(NamedTuple):
    """A request is the applier's whole input.

    Each line of its output is an object with one key: `change`, `patch` in base 64, and last `left`
    with the number of changes that are still held, or else `error` beside a `reason`.
    """

    job: str
    workspace: str
    started_ns: int
    """When the latest sandbox was launched."""
    paths: Sequence[str] = ()
    binary: bool = False
    conflicts: str = Conflicts.REFUSE
