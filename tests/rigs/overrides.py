"""Nodes whose supervisor runs with some of its constants or functions replaced."""

import sys

_SERVE = """
import sys
from pathlib import PosixPath
from unittest.mock import patch, sentinel
import nodeagent.__main__
for name, value in {values!r}.items():
    patch(name, value).start()
del sys.argv[0]
nodeagent.__main__.main()
"""


def with_overrides(values):
    """What to put before a node's command. The keys of `values` are dotted names.

    A function that is given `mock.DEFAULT` does nothing.
    """
    return [sys.executable, "-c", _SERVE.format(values=values)]
