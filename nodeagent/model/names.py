"""The names that become directories on the volume, and globs for agents' names."""

import functools
import re
import string
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Self

from nodeagent.model.errors import quoted
from nodeagent.model.references import Reference

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,127}")
_NAME_CHARACTERS = string.ascii_letters + string.digits + "._-"
_GLOB_PART = re.compile(r"[A-Za-z0-9._*?-]|\[!?[A-Za-z0-9._-]+\]")
_MAX_LENGTH = 128


class Name(str):
    """This is the name of an agent, a session, a harness or a snapshot."""

    @classmethod
    def parse(cls, text: str) -> Self:
        if not cls.is_valid(text):
            raise ValueError(
                f"{quoted(text)} is not a name; use up to 128 letters, digits, '.', '_' and '-', "
                "and start with a letter or a digit"
            )
        return cls(text)

    @staticmethod
    def is_valid(text: str) -> bool:
        return bool(_NAME.fullmatch(text))


class SnapshotName(str):
    """This is the name of a snapshot or, in a policy, a pattern for names with `*` and `?`."""

    @classmethod
    def parse(cls, text: str) -> Self:
        if not Name.is_valid(re.sub(r"[*?]", "x", text)):
            Name.parse(text)
        return cls(text)


class AgentGlob(str):
    """This is an agent's name, or a pattern for names with `*`, `?` and `[a-z]` as in a shell."""

    @classmethod
    def parse(cls, text: str) -> Self:
        if not 0 < len(text) <= _MAX_LENGTH or _GLOB_PART.sub("", text) or text[0] in "._-":
            raise ValueError(
                f'{quoted(text)} is not an agent\'s name or a glob; write one like "risk-*"'
            )
        return cls(text)

    def overlaps(self, other: str) -> bool:
        """Says whether some name could match both."""
        ours, theirs = _GLOB_PART.findall(self), _GLOB_PART.findall(other)

        @functools.cache
        def rests_overlap(i: int, j: int) -> bool:
            if i == len(ours) or j == len(theirs):
                return {*ours[i:], *theirs[j:]} <= {"*"}
            if "*" in (ours[i], theirs[j]):
                return rests_overlap(i + 1, j) or rests_overlap(i, j + 1)
            common = (fnmatchcase(c, ours[i]) & fnmatchcase(c, theirs[j]) for c in _NAME_CHARACTERS)
            return any(common) and rests_overlap(i + 1, j + 1)

        return rests_overlap(0, 0)


def is_among(agent: str, globs: Iterable[str]) -> bool:
    """Says whether a glob matches the agent. None matches a name that is empty or too long."""
    return 0 < len(agent) <= _MAX_LENGTH and any(fnmatchcase(agent, glob) for glob in globs)


class ImageName(str):
    """This is the name of an image. It may look like team/tool:1.2, or be any reference."""

    @classmethod
    def parse(cls, text: str) -> Self:
        is_plain = Name.is_valid(re.sub("[/:]", "-", text)) and ".." not in text
        if not (is_plain or Reference.in_name(text)):
            raise ValueError(
                f"{quoted(text)} cannot name an image; write one like python-3.13, or a reference "
                "like registry.example.com/python:3.13"
            )
        return cls(text)
