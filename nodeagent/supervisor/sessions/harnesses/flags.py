"""Reads the flags in a harness's `command`, so that none is silently overridden by ours."""

import posixpath
from collections.abc import Iterator, Mapping
from typing import NamedTuple

_KEYS = {"model", "approvals", "instructions", "mcp_servers", "base_url"}


class _Flag(NamedTuple):
    """This is one use of a flag, and the places in the command of it and its value."""

    name: str
    value: str
    places: range


class Flags:
    """These are the flags that a spec gives to a harness's program.

    The command may start with a wrapper that has flags of its own. So short flags count only after
    a word that names the program.
    """

    def __init__(self, command: tuple[str, ...] | None, program: str) -> None:
        words = self._words = command or (program,)
        named = [n for n, word in enumerate(words) if posixpath.basename(word).startswith(program)]
        named = [n for n in named if " " not in words[n]]
        self._given: list[_Flag] = []
        for index in range(named[0] + 1 if named else 1, len(words)):
            word, following = words[index], "".join(words[index + 1 : index + 2])
            if word.startswith("--"):
                name, is_joined, value = word.partition("=")
            elif named and word.startswith("-") and " " not in word[:3]:
                name, is_joined, value = word[:2], word[2:], word[2:].removeprefix("=")
            else:
                continue
            places = range(index, index + (1 if is_joined else 2))
            self._given.append(_Flag(name, value if is_joined else following, places))

    def values(self, *spellings: str) -> list[str]:
        """Returns the word after each use of a flag, which means nothing if it takes no value."""
        return [each.value for each in self._given if each.name in spellings]

    def command_without(self, *spellings: str) -> list[str]:
        """Returns the command without a flag that takes a value."""
        dropped = {n for each in self._given if each.name in spellings for n in each.places}
        return [word for index, word in enumerate(self._words) if index not in dropped]

    def has(self, *spellings: str) -> bool:
        return bool(self.values(*spellings))

    def conflicts(
        self, ours: Mapping[str, str], **agreeing: str | None
    ) -> Iterator[tuple[str, str]]:
        """`ours` maps a flag's spellings to the key that sets it, or to why it cannot be given.

        A flag passes if its value is the one that `agreeing` has for its key.
        """
        for spellings, key in ours.items():
            for name, value, _ in self._given:
                if name in spellings.split() and agreeing.get(key) != value:
                    yield "command", conflict(name, key)


def conflict(flag: str, key: str) -> str:
    why = f"nodeagent sets that from the harness's `{key}`" if key in _KEYS else key
    return f"{flag} cannot be honoured, since {why}; remove it"
