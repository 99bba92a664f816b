"""The names that become directories on the volume."""

import re
from typing import Self

from nodeagent.model.errors import quoted

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,127}")


class Name(str):
    """This is the name of an agent, a session or a harness."""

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


class ImageName(str):
    """This is the name of an image. It may look like team/tool:1.2, but nothing is ever pulled."""

    @classmethod
    def parse(cls, text: str) -> Self:
        if not Name.is_valid(re.sub("[/:]", "-", text)) or ".." in text:
            raise ValueError(f"{quoted(text)} cannot name an image; write one like python-3.13")
        return cls(text)
