"""Host uids, one for each live sandbox, unique among all of the supervisors on a host."""

import contextlib
import fcntl
import os
import random
from collections.abc import Iterator

from nodeagent.model.config import UidRange
from nodeagent.model.errors import NodeFullError


class UidPool:
    """The pool lends uids. Each is held by a lock on that byte of a file, which a crash frees."""

    def __init__(self, uids: UidRange, lock_file: str) -> None:
        self.proxy_uid = int(uids.first)
        self._uids = range(uids.first + 1, uids.first + uids.count)
        self._locks = os.open(lock_file, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        self._held: set[int] = set()  # A process never conflicts with its own locks.

    @property
    def free(self) -> int:
        """As far as this supervisor knows."""
        return len(self._uids) - len(self._held)

    @contextlib.contextmanager
    def lease(self) -> Iterator[int]:
        uid = self._take()
        self._held.add(uid)
        try:
            yield uid
        finally:
            fcntl.lockf(self._locks, fcntl.LOCK_UN, 1, uid)
            self._held.remove(uid)

    def _take(self) -> int:
        start = random.randrange(len(self._uids))
        for step in range(len(self._uids)):
            uid = self._uids[start - step]
            if uid not in self._held:
                with contextlib.suppress(BlockingIOError, PermissionError):
                    fcntl.lockf(self._locks, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, uid)
                    return uid
        raise NodeFullError("every host uid is in use; wait, or raise uids.count in the config")
