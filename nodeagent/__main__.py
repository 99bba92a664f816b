"""The `nodeagent` command. Most of a short run would go on starting and ending Python."""

import gc
import os
import sys
from typing import NoReturn


def main() -> NoReturn:
    gc.set_threshold(100_000)  # Importing makes many objects, and no garbage.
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
