"""This module matches a path against one glob, or against very many at once.

A glob is compiled to its literal text in UTF-8, with one byte that UTF-8 never uses for each `*`
and another for each `/**`. Matching keeps, as the bits of one integer, every position in the path
that the glob so far can have reached. So each byte of a glob costs a few operations on that
integer, and nothing is ever tried twice.
"""

import bisect
import functools
import heapq
import itertools
import re
from collections.abc import Collection

from nodeagent.policy.paths import decode_harmless
from nodeagent.policy.steps import Budget, Steps

_STAR, _ANY_SEGMENTS, _SLASH = 0xFD, 0xFE, ord("/")
_TOKENS = re.compile(rb"[\xfd\xfe]|[^\xfd\xfe]+")
_ESCAPED_SLASH = re.compile("%2[Ff]")
_ONLY = [b"0" * byte + b"1" + b"0" * (255 - byte) for byte in range(256)]
"""Each table translates one byte to the digit 1, and all others to 0."""
_SORTED_AT_ONCE = 512


def compiled(glob: str, *, loosely: bool) -> list[bytes]:
    """Returns the glob's forms. `loosely` overlooks case and a final slash, as some servers do."""
    if loosely:
        glob = glob.lower().removesuffix("/")
    # A path with an escaped slash is also read with a plain one.
    forms = dict.fromkeys([glob, _ESCAPED_SLASH.sub("/", glob)]) if "%" in glob else [glob]
    literal = functools.partial(_literal, loosely=loosely)
    return [
        b"\xfe".join(b"\xfd".join(map(literal, part.split("*"))) for part in form.split("/**"))
        for form in forms
    ]


def _literal(text: str, *, loosely: bool) -> bytes:
    decoded = decode_harmless(text)  # An escape may stand for a capital.
    return (decoded.lower() if loosely else decoded).encode(errors="surrogatepass")


def has_wildcard(form: bytes) -> bool:
    return _STAR in form or _ANY_SEGMENTS in form


def matches(glob: str, path: str, *, loosely: bool = False) -> bool:
    subject = Subject(path, loosely=loosely)
    return any(subject.advance(1, form) & subject.end for form in compiled(glob, loosely=loosely))


class Subject:
    """A subject is a path that is being matched. Bit N stands for having used up N of its bytes."""

    def __init__(self, path: str, *, loosely: bool) -> None:
        if loosely:
            path = path.lower().removesuffix("/")
        self.text = path.encode(errors="surrogatepass")
        self.end = 1 << len(self.text)
        self._places: dict[int, int] = {}

    def advance(self, reached: int, piece: bytes) -> int:
        """Returns the positions at which this piece of a compiled glob can end."""
        for token in _TOKENS.findall(piece):
            if token[0] == _STAR:
                # The carry of the addition runs from each position to the end of its segment.
                inside = (self.end - 1) ^ self._places_of(_SLASH)
                reached |= ((reached & inside) + inside) ^ inside
            elif token[0] == _ANY_SEGMENTS:
                boundaries = self._places_of(_SLASH) | self.end
                reached &= boundaries
                reached = boundaries & -(reached & -reached)
            elif reached & (reached - 1):
                reached = self._past_literal(reached, token)
            elif self.text.startswith(token, reached.bit_length() - 1):
                reached <<= len(token)
            else:
                return 0
            if not reached:
                break
        return reached

    def may_take(self, reached: int, byte: int) -> bool:
        """Whether a glob that goes on with this byte is worth following."""
        if byte >= _STAR:
            return True
        if reached & (reached - 1):
            return bool(reached & self._places_of(byte))
        return reached < self.end and self.text[reached.bit_length() - 1] == byte

    def _past_literal(self, reached: int, literal: bytes) -> int:
        for byte in literal:
            if not (reached := (reached & self._places_of(byte)) << 1):
                break
        return reached

    def _places_of(self, byte: int) -> int:
        if (places := self._places.get(byte)) is None:
            places = int(self.text.translate(_ONLY[byte])[::-1], 2) if byte in self.text else 0
            self._places[byte] = places
        return places


def in_order(keys: Collection[bytes]) -> Steps[tuple[bytes, ...]]:
    """Sorts compiled globs for `search`."""
    runs, unsorted = [], iter(keys)
    while run := sorted(itertools.islice(unsorted, _SORTED_AT_ONCE)):
        runs.append(run)
        yield
    ordered, merged = [], heapq.merge(*runs)
    while some := [*itertools.islice(merged, 64)]:
        ordered += some
        yield
    return tuple(ordered)


def search(
    keys: tuple[bytes, ...], label: bytes, subject: Subject, budget: Budget
) -> Steps[list[bytes]]:
    """Returns the keys that match, among those that are `label` followed by a compiled glob.

    Sorted keys form a trie, in which a node is the run of keys that share a beginning. Each
    beginning is matched once, and the whole run is dropped if that fails.
    """
    low = bisect.bisect_left(keys, label)
    high = bisect.bisect_left(keys, label + b"\xff", low)
    found, runs = [], [(low, high, len(label), 1)] if low < high else []
    while runs:
        yield
        low, high, done, reached = runs.pop()
        shared = _common_start(keys[low], keys[high - 1])
        budget.spend(1 + len(shared) - done)
        if not (reached := subject.advance(reached, shared[done:])):
            continue
        if keys[low] == shared:
            found += [shared] if reached & subject.end else []
            low += 1
        while low < high:
            budget.spend(1)
            byte = keys[low][len(shared)]
            after = bisect.bisect_left(keys, shared + bytes([byte + 1]), low, high)
            if subject.may_take(reached, byte):
                runs.append((low, after, len(shared), reached))
            low = after
    return found


def _common_start(one: bytes, other: bytes) -> bytes:
    if one is other:
        return one
    size = min(len(one), len(other))
    differing = int.from_bytes(one[:size]) ^ int.from_bytes(other[:size])
    return one[: size - (differing.bit_length() + 7) // 8]
