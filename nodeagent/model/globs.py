"""Patterns for the paths in a workspace, as `hide` and `protect` take them."""

import glob
import re
from typing import Self

from nodeagent.model.errors import quoted

_MAX_LENGTH = 2048


class WorkspaceGlob(str):
    """This is a path from the workspace's top. `*` is part of a name, and `**` any directories."""

    @classmethod
    def parse(cls, text: str) -> Self:
        names = [name for name in text.split("/") if name not in ("", ".")]
        if not text or len(text) > _MAX_LENGTH:
            raise ValueError(f'write a path of up to {_MAX_LENGTH} characters, like "**/.env"')
        if text.startswith(("/", "~/")) or ".." in names:
            raise ValueError(f"{quoted(text)}: write it from the top of the workspace, like .env")
        if any("**" in name and name != "**" for name in names):
            raise ValueError(f'{quoted(text)}: ** is a whole name, as in "**/*.pem"')
        # Taken literally, each of these would silently guard nothing.
        if text.startswith("!"):
            raise ValueError(f"{quoted(text)}: there are no exceptions with !; list what to guard")
        if re.search(r"\{[^\]].*,.*\}", text):
            raise ValueError(f"{quoted(text)}: braces are not expanded; list each path")
        if "\\" in text or text != text.strip():
            problem = "has a backslash or an outer space; use / between names, and ? for either"
            raise ValueError(f"{quoted(text)} {problem}")
        return cls(("./" * text.startswith(("./!", "./~")) + "/".join(names)) or ".")

    @classmethod
    def of(cls, path: str) -> Self:
        """Returns the pattern for that relative path. A character that none can hold is a `?`."""
        escaped = re.sub(r"[\\\ud800-\udfff]|\A\s|\s\Z", "?", glob.escape(path))
        return cls.parse("./" + escaped.replace("{", "[{]"))
