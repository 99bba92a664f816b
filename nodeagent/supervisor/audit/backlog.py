"""Counts the rows that wait to be written, so that one team's cannot crowd out another's."""

from collections import Counter, deque

from nodeagent.model.units import MI

MAX_ACCOUNT_BYTES = 32 * MI
MAX_TOTAL_BYTES = 96 * MI
RESERVED_BYTES = 512 * 1024
"""Each account may have this much waiting, whatever the others have."""
_BYTES_OF_A_DICT = 400


class Backlog:
    """The backlog knows the account and the size of each waiting row, oldest first."""

    def __init__(self) -> None:
        self._rows: deque[tuple[str, int]] = deque()
        self._bytes = Counter[str]()
        self._total = 0
        self._dropped = Counter[str]()

    def admit(self, account: str, size: int) -> bool:
        """Counts a row as waiting, or as dropped if its account has no room for it."""
        most = MAX_ACCOUNT_BYTES if self._total < MAX_TOTAL_BYTES else RESERVED_BYTES
        if self._bytes[account] >= most:
            self._dropped[account] += 1
            return False
        self.add(account, size)
        return True

    def add(self, account: str, size: int) -> None:
        size += _BYTES_OF_A_DICT
        self._rows.append((account, size))
        self._bytes[account] += size
        self._total += size

    def release(self, count: int) -> None:
        """Notes that so many of the oldest rows have been written."""
        for _ in range(count):
            account, size = self._rows.popleft()
            self._bytes[account] -= size
            self._total -= size

    def take_dropped(self) -> dict[str, int]:
        """Returns how many rows each account has lost since the last call."""
        dropped, self._dropped = self._dropped, Counter()
        return dropped
