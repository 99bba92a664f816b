"""Other builds of init, and nodes that use them."""

import sys
from pathlib import Path

from nodeagent.init.build import compile_init

_SERVE = """
import pathlib, sys
import nodeagent.__main__, nodeagent.init
from nodeagent.supervisor.processes import init_link
nodeagent.init.PROGRAM = pathlib.Path({program!r})
init_link.KILL_SECONDS = {kill_seconds} or init_link.KILL_SECONDS
del sys.argv[0]
nodeagent.__main__.main()
"""


def with_init(program, kill_seconds=None):
    """What to put before a node's command, for its sandboxes to have that program as init."""
    return [sys.executable, "-c", _SERVE.format(program=str(program), kill_seconds=kill_seconds)]


def hostile_init(directory):
    source = Path(__file__).with_name("hostile_init.c")
    compile_init(program := directory / "hostile", ["-static"], [source])
    return program


def sanitized_init(directory):
    """Any fault ends it. The sanitizers' libraries are in the node's /usr, which sandboxes see."""
    flags = ["-O1", "-g", "-no-pie", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    compile_init(program := directory / "sanitized", flags)
    return program
