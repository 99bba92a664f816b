"""This module limits a rate, and allows a burst."""


class TokenBucket:
    """A bucket starts with `size` tokens, and gains `rate` each second up to that size."""

    def __init__(self, size: float, rate: float) -> None:
        self._size = self._tokens = size
        self._rate = rate
        self._filled_at = 0.0

    def take(self, tokens: float, now: float) -> bool:
        """Returns whether there were enough. If not, it takes what there is."""
        left = self._filled(now) - tokens
        self._tokens = max(left, 0)
        return left >= 0

    def reserve(self, now: float) -> float:
        """Takes one token, even one that is yet to come, and returns the seconds until it has."""
        self._tokens = self._filled(now) - 1
        return max(-self._tokens / self._rate, 0)

    def _filled(self, now: float) -> float:
        elapsed, self._filled_at = now - self._filled_at, now
        return min(self._tokens + elapsed * self._rate, self._size)
