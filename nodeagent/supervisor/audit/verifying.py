"""Finds a row that was changed, removed or moved. It may block."""

import contextlib
import hashlib
from collections import defaultdict
from collections.abc import Generator, Iterator
from pathlib import Path

import msgspec

from nodeagent.model.governance import Verification
from nodeagent.supervisor.audit.chain import Link, chains_with, head_of, is_sealed, segments_in
from nodeagent.supervisor.audit.upkeep import horizon_of
from nodeagent.supervisor.volume.journal import Cursor

_MAX_PROBLEMS = 100


class _Row(msgspec.Struct):
    """These are the fields of a row that join it to its chain."""

    time: str
    chain: str
    seq: int
    prev: str | None
    hash: str
    follows: Link | None = None


def verify(directory: Path) -> Iterator[Verification | None]:
    """Yields None wherever it may be interrupted, and the result last."""
    return _Verifier(directory).run()


class _Verifier:
    """A verifier walks every chain once, and collects the problems that it finds."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._problems: list[str] = []
        self._rows = 0
        self._awaited: dict[tuple[str, int], list[tuple[Link, str]]] = defaultdict(list)
        """The rows that something names, with what that is."""

    def run(self) -> Iterator[Verification | None]:
        # In this order, so that whatever is named has been written by the time it is looked for.
        yield from self._await_heads()
        for segments in segments_in(self._directory).values():
            for _, first in self._rows_of(segments[0], quietly=True):
                if first and first.follows:
                    self._await(first.follows, segments[0])
                yield None
                if first:
                    break
        chains, ends = segments_in(self._directory), []
        for chain, segments in chains.items():
            ends.append((yield from self._walk(chain, segments)))
        horizon = horizon_of(self._directory)
        for link, source in (each for named in self._awaited.values() for each in named):
            if link.time > horizon:
                self._report(f"row {link.seq} of {link.chain}, which {source} names, is missing")
        digest = hashlib.sha256(" ".join(ends).encode()).hexdigest()
        yield Verification(self._rows, len(chains), (*self._problems,), digest)

    def _await_heads(self) -> Iterator[None]:
        closed, headless = {*chains_with(".closed", self._directory)}, []
        for chain in sorted(
            {*segments_in(self._directory), *chains_with(".head", self._directory)}
        ):
            yield
            has_just_begun = chain not in closed and _is_empty(self._directory / f"{chain}.head")
            if head := head_of(self._directory, chain):
                self._await(head.last, f"{chain}.head")
            elif not has_just_begun:
                headless.append(chain)
        # Listed anew, since retention may have removed a chain meanwhile.
        for chain in sorted(segments_in(self._directory).keys() & headless):
            self._report(f"{chain}.head is missing or damaged")

    def _await(self, link: Link, source: str) -> None:
        self._awaited[link.chain, link.seq].append((link, source))

    def _walk(self, chain: str, segments: list[str]) -> Generator[None, None, str]:
        """Returns its last hash."""
        last: _Row | None = None
        for place, row in (each for name in segments for each in self._rows_of(name)):
            yield
            if not row:
                continue
            self._rows += 1
            if row.chain != chain:
                self._report(f"{place}: the row belongs to another chain")
            elif last and (row.seq, row.prev) != (last.seq + 1, last.hash):
                self._report(
                    f"{place}: row {row.seq} does not follow from row {last.seq} before it"
                )
            elif not last and row.seq != 1 and not (row.follows and row.follows.hash == row.prev):
                self._report(f"{place}: the rows before row {row.seq} are missing")
            for link, source in self._awaited.pop((chain, row.seq), ()):
                if link.hash != row.hash:
                    self._report(f"{place}: the row is not the one that {source} names")
            last = row
        return last.hash if last else ""

    def _rows_of(self, name: str, *, quietly: bool = False) -> Iterator[tuple[str, _Row | None]]:
        cursor, number = Cursor(self._directory / name), 0
        with contextlib.suppress(FileNotFoundError):
            while lines := cursor.read_lines():
                for line in lines:
                    number += 1
                    place = f"{name}, line {number}"
                    if not (quietly or is_sealed(line)):
                        self._report(f"{place}: the row was changed")
                    yield place, _row_in(line)

    def _report(self, problem: str) -> None:
        if len(self._problems) < _MAX_PROBLEMS:
            self._problems.append(problem)


def _row_in(line: bytes) -> _Row | None:
    try:
        return msgspec.json.decode(line, type=_Row)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None


def _is_empty(path: Path) -> bool:
    with contextlib.suppress(FileNotFoundError):
        return not path.stat().st_size
    return False
