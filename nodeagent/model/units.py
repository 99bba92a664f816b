"""Numbers as people write them: sizes, durations, cores and counts.

`parse` raises ValueError with the fix, and `str` gives text that parses to the same value.
"""

import re
from decimal import Decimal
from typing import Self

from nodeagent.model.errors import quoted

_NUMBER = r"([0-9]{1,19}(?:\.[0-9]{0,20})?|\.[0-9]{1,20})"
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


class Size(int):
    """A size is a number of bytes. As in Kubernetes, Mi is 1024² and M is 1000²."""

    @classmethod
    def parse(cls, text: str) -> Self:
        match = re.fullmatch(_NUMBER + r" ?([kmgt]i?)?b?", text.strip().lower())
        if not match:
            raise ValueError(f"{quoted(text)} is not a size; write one like 512Mi or 1.5GB")
        size = int(Decimal(match[1]) * _SIZE_UNITS[match[2] or ""])
        if not 0 < size < 2**60:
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


class Duration(float):
    """A duration is a number of seconds."""

    @classmethod
    def parse(cls, text: str) -> Self:
        spelled = text.strip().lower()
        if re.fullmatch(_NUMBER, spelled):
            spelled += "s"
        if len(spelled) > 64 or not re.fullmatch(f"(?:{_DURATION_PART})+", spelled):
            raise ValueError(f"{quoted(text)} is not a duration; write one like 90s or 1h30m")
        parts = re.findall(_DURATION_PART, spelled)
        seconds = round(float(sum(Decimal(n) * _SECONDS[unit] for n, unit in parts)), 3)
        if not 0 < seconds <= 3650 * 86400:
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
        match = re.fullmatch(_NUMBER + "(m?)", text.strip())
        if not match:
            raise ValueError(f"{quoted(text)} is not a number of cores; write one like 2 or 0.5")
        return cls(float(match[1]) / (1000 if match[2] else 1))

    def __str__(self) -> str:
        return f"{self:g}"


class Count(int):
    """A count is a whole number above zero."""

    least = 1

    @classmethod
    def parse(cls, text: str) -> Self:
        digits = text.strip().removesuffix(".0")
        if not re.fullmatch("[0-9]{1,10}", digits) or not cls.least <= int(digits) < 2**32:
            raise ValueError(
                f"{quoted(text)} is not a whole number from {cls.least} to {2**32 - 1}"
            )
        return cls(digits)


class Whole(Count):
    """This is a whole number that may be zero."""

    least = 0


class Factor(float):
    """A factor is a multiplier above zero."""

    @classmethod
    def parse(cls, text: str) -> Self:
        if not re.fullmatch(_NUMBER, text.strip()) or not float(text):
            raise ValueError(f"{quoted(text)} is not a number above zero; write one like 4 or 1.5")
        return cls(text)
