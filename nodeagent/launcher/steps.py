"""Names each system call's purpose, so that a failure can say what was being done."""

import contextlib
from collections.abc import Iterator

from nodeagent.ipc.launcher import Failed, Step


class StepError(Exception):
    """A step failed. It carries the report for the supervisor."""

    def __init__(self, report: Failed) -> None:
        super().__init__(report)
        self.report = report


@contextlib.contextmanager
def step(name: Step, detail: object = "") -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StepError(Failed(name, error.errno or 0, str(detail))) from error
