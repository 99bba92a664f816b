"""The `nodeagent` command. Most of a short run would go on starting and ending Python."""

import gc
import os
import sys
from typing import NoReturn

_IMPORTED_OBJECTS = 300_000
"""A whole node's imports make fewer than this and no garbage, so a collection would be wasted."""


def main() -> NoReturn:
    gc.set_threshold(_IMPORTED_OBJECTS)
    from nodeagent import cli

    status = cli.main()
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            status = status or 1
    os._exit(status)


if __name__ == "__main__":
    main()
