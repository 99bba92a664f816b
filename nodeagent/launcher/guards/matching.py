"""Finds the paths of a tree that match a glob. It follows a link only by its name."""

import errno
import fnmatch
import functools
import os
import re
from collections.abc import Iterator

_MAX_ENTRIES = 5_000_000
"""A launch looks at no more names than this."""
_MAX_PATH = 3000
"""A directory that lies deeper counts as unreadable, since its paths would be too long to open."""
_ESCAPED = r"\[([*?\[{])\]"


class Walker:
    """The walker lists directories, and counts what it has seen."""

    def __init__(self) -> None:
        self._seen = 0
        self._directories: dict[str, list[str] | None] = {}
        self._names: dict[str, list[str]] = {}

    def matches(self, top: str, glob: str) -> Iterator[str]:
        """Yields relative paths. One whose last names are spelt out may not exist.

        A directory that cannot be listed is yielded whole, as the sandbox may be able to open it.
        """
        parts = [name for name in glob.split("/") if name != "."]
        while parts[-1:] == ["**"]:  # A directory's guard covers all beneath it.
            parts.pop()
        pending, done = [("", 0)], set()
        while pending:
            if (state := pending.pop()) in done:
                continue
            done.add(state)
            path, index = state
            if index == len(parts):
                yield path
                continue
            part, directory = parts[index], os.path.join(top, path)
            if part != "**" and is_literal(part) and not self._is_listed(directory):
                pending.append((os.path.join(path, as_path(part)), index + 1))
            elif (inner := self._list(directory)) is None:
                yield path
            elif part == "**":
                pending.append((path, index + 1))
                pending += ((os.path.join(path, name), index) for name in inner)
            else:
                names = filter(_pattern(part).match, self._names[directory])
                pending += ((os.path.join(path, name), index + 1) for name in names)

    def entries(self, top: str) -> Iterator[os.DirEntry[str]]:
        """Yields all that lies beneath a directory, as far as that can be read."""
        pending = [top]
        while pending:
            for entry in self._scan(pending.pop()) or ():
                yield entry
                if entry.is_dir(follow_symlinks=False):
                    pending.append(entry.path)

    def _is_listed(self, directory: str) -> bool:
        return self._directories.get(directory) is not None

    def _list(self, directory: str) -> list[str] | None:
        """Returns the names of its directories, and remembers those and all its names."""
        if directory not in self._directories:
            entries = self._scan(directory)
            inner = [each.name for each in entries or () if each.is_dir(follow_symlinks=False)]
            self._directories[directory] = None if entries is None else inner
            self._names[directory] = [each.name for each in entries or ()]
        return self._directories[directory]

    def _scan(self, directory: str) -> list[os.DirEntry[str]] | None:
        if len(os.fsencode(directory)) > _MAX_PATH:
            return None
        found = []
        try:
            with os.scandir(directory) as entries:
                for entry in entries:
                    found.append(entry)
                    if self._seen + len(found) > _MAX_ENTRIES:
                        raise OSError(errno.E2BIG, "")
        except PermissionError:
            return None
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
                raise
        self._seen += len(found)
        return found


def is_literal(glob: str) -> bool:
    """Says whether it names one path. A special character may stand alone in brackets."""
    return not re.search(r"[*?\[]", re.sub(_ESCAPED, "", glob))


def as_path(literal: str) -> str:
    return re.sub(_ESCAPED, r"\1", literal)


@functools.cache
def _pattern(part: str) -> re.Pattern[str]:
    return re.compile(fnmatch.translate(part))
