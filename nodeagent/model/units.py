"""Numbers as people write them: sizes, durations, cores and counts.

`parse` raises ValueError with the fix, and `str` gives text that parses to the same value.
"""

import re
from decimal import Decimal
from typing import Self

from nodeagent.model.errors import quoted

_DIGITS = r"[0-9](?:_?[0-9]){0,63}"
_NUMBER = rf"\+?((?:{_DIGITS}(?:\.(?:{_DIGITS})?)?|\.{_DIGITS})(?:[eE][-+]?[0-9]{{1,3}})?)"
_IN_ANOTHER_BASE = r"\+?0(?:x(?:_?[0-9a-f]){1,16}|o(?:_?[0-7]){1,22}|b(?:_?[01]){1,64})"
_TOO_LARGE = 10**19
_BINARY = {"Ti": 1024**4, "Gi": 1024**3, "Mi": 1024**2, "Ki": 1024}
_DECIMAL = {"T": 1000**4, "G": 1000**3, "M": 1000**2, "k": 1000}
_SIZE_UNITS = {"": 1} | {unit.lower(): size for unit, size in (_BINARY | _DECIMAL).items()}
_SECONDS: dict[str, int | Decimal] = {
    "d": 86400,
    "h": 3600,
    "m": 60,
    "s": 1,
    "ms": Decimal("0.001"),
}
_DURATION_PART = _NUMBER + r" ?(ms|d|h|m|s) ?"

MI, GI = 1024**2, 1024**3


def read_number(text: str) -> Decimal | None:
    """Reads a number with no minus sign, in any form that JSON, YAML or Python writes."""
    spelled = text.strip().lower()
    if re.fullmatch(_IN_ANOTHER_BASE, spelled):
        return Decimal(int(spelled, 0))
    match = re.fullmatch(_NUMBER, spelled)
    return Decimal(match[1]) if match else None


class Size(int):
    """A size is a number of bytes. As in Kubernetes, Mi is 1024² and M is 1000²."""

    @classmethod
    def parse(cls, text: str) -> Self:
        if match := re.fullmatch(_NUMBER + r" ?([kmgt]i?)?b?", text.strip().lower()):
            size: Decimal | None = Decimal(match[1]) * _SIZE_UNITS[match[2] or ""]
        else:
            size = read_number(text)
        if size is None:
            raise ValueError(f"{quoted(text)} is not a size; write one like 512Mi or 1.5GB")
        if not 1 <= size < 2**60:
            raise ValueError(f"{quoted(text)} is out of range; write a size like 512Mi")
        return cls(size)

    def __str__(self) -> str:
        spellings = [
            f"{self // size}{unit}"
            for unit, size in (_BINARY | _DECIMAL).items()
            if self and self % size == 0
        ]
        return min(spellings, key=len, default=int.__repr__(self))


def rounded_size(size: int, *, down: bool = False) -> str:
    """Writes a measured size, whose last digits do not matter, like 1.5Gi.

    Room that is left is rounded `down`, so that it never seems enough for what it has no room for.
    """
    for unit, unit_size in _BINARY.items():
        if size >= unit_size:
            number = size * 10 // unit_size / 10 if down else size / unit_size
            return f"{number:.1f}".removesuffix(".0") + unit
    return f"{size}B"


MAX_SECONDS = 3650 * 86400


class Duration(float):
    """A duration is a number of seconds."""

    @classmethod
    def parse(cls, text: str) -> Self:
        spelled = text.strip().lower()
        if (number := read_number(spelled)) is not None:
            parts = [(number, "s")]
        elif len(spelled) <= 64 and re.fullmatch(f"(?:{_DURATION_PART})+", spelled):
            parts = re.findall(_DURATION_PART, spelled)
        else:
            raise ValueError(f"{quoted(text)} is not a duration; write one like 90s or 1h30m")
        seconds = round(float(sum(Decimal(n) * _SECONDS[unit] for n, unit in parts)), 3)
        if not 0 < seconds <= MAX_SECONDS:
            raise ValueError(f"{quoted(text)} is not between 1ms and 3650d; for none, leave it out")
        return cls(seconds)

    def __str__(self) -> str:
        for unit, seconds in (("h", 3600), ("m", 60)):
            if self % seconds == 0:
                return f"{int(self // seconds)}{unit}"
        return f"{self:.3f}".rstrip("0").removesuffix(".") + "s"


class Cores(float):
    """This is CPU time for each second of wall time. As in Kubernetes, 500m is half a core."""

    @classmethod
    def parse(cls, text: str) -> Self:
        spelled = text.strip()
        number = read_number(spelled.removesuffix("m"))
        if number is None or number >= _TOO_LARGE:
            raise ValueError(f"{quoted(text)} is not a number of cores; write one like 2 or 0.5")
        return cls(float(number) / (1000 if spelled.endswith("m") else 1))

    def __str__(self) -> str:
        return f"{self:g}"


class Count(int):
    """A count is a whole number above zero."""

    least = 1

    @classmethod
    def parse(cls, text: str) -> Self:
        number = read_number(text)
        if number is None or not cls.least <= number < 2**32 or number != int(number):
            raise ValueError(
                f"{quoted(text)} is not a whole number from {cls.least} to {2**32 - 1}"
            )
        return cls(number)


class Whole(Count):
    """This is a whole number that may be zero."""

    least = 0


class Factor(float):
    """A factor is a multiplier above zero."""

    @classmethod
    def parse(cls, text: str) -> Self:
        number = read_number(text)
        if number is None or not 0 < float(number) < _TOO_LARGE:
            raise ValueError(f"{quoted(text)} is not a number above zero; write one like 4 or 1.5")
        return cls(number)
