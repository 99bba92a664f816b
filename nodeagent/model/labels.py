"""Labels, which a caller puts on a sandbox in order to find it again."""

import re
from collections.abc import Mapping
from typing import Any, Self

from nodeagent.model.errors import InvalidInputError, quoted

MAX_LABELS = 32
MAX_CHARACTERS = 2048
"""This is for all keys and values together, since each of a sandbox's audit rows repeats them."""


class LabelKey(str):
    """This is the key of a label."""

    @classmethod
    def parse(cls, text: str) -> Self:
        if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._/-]{0,127}", text):
            raise ValueError(
                f"{quoted(text)} cannot be a label's key; use up to 128 letters, digits, '.', '_', "
                "'/' and '-', and start with a letter or a digit"
            )
        return cls(text)


class LabelValue(str):
    """This is the value of a label."""

    @classmethod
    def parse(cls, text: str) -> Self:
        if len(text) > 256 or not text.isprintable():
            raise ValueError(
                f"{quoted(text)} cannot be a label's value; use one line of up to 256 characters"
            )
        return cls(text)


Labels = dict[LabelKey, LabelValue]


def require_few(labels: Mapping[Any, str]) -> None:
    if len(labels) > MAX_LABELS:
        raise InvalidInputError(f"has more than the limit of {MAX_LABELS} entries", field="labels")
    if sum(len(key) + len(value) for key, value in labels.items()) > MAX_CHARACTERS:
        problem = f"has more than the limit of {MAX_CHARACTERS:,} characters in all"
        raise InvalidInputError(problem, field="labels")


def has_all(labels: Mapping[str, str], wanted: Mapping[str, str]) -> bool:
    return wanted.items() <= labels.items()
