"""Says why a source gave no secret. No such text has a secret, or anything that a source said."""

import logging
import math
import time

_log = logging.getLogger(__name__)

_QUIET_SECONDS = 60


class SourceError(Exception):
    """A source has failed. A sandbox is told the `kind`, and only the log has the `detail`."""

    def __init__(self, kind: str, detail: str = "") -> None:
        super().__init__(kind)
        self.kind = kind
        self.detail = detail


class FailureLog:
    """This logs one secret's failures, at most one a minute, and says when they are over."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._logged_at = -math.inf
        self._left_out = 0
        self._was_last_a_failure = False

    def failed(self, error: SourceError) -> None:
        if time.monotonic() - self._logged_at < _QUIET_SECONDS:
            self._left_out += 1
            return
        words = error.kind + (f" ({error.detail})" if error.detail else "")
        words += f"; {self._left_out} earlier failures were not logged" if self._left_out else ""
        _log.warning("cannot get the secret %s: %s", self._name, words)
        self._logged_at, self._left_out, self._was_last_a_failure = time.monotonic(), 0, True

    def succeeded(self) -> None:
        if self._was_last_a_failure:
            _log.info("the source of the secret %s works again", self._name)
        self._was_last_a_failure = False
