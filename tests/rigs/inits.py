"""Other builds of init, and nodes that use them."""

from pathlib import Path

from nodeagent.init.build import compile_init
from nodeagent.supervisor.processes.init_link import KILL_SECONDS
from tests.rigs.overrides import with_overrides


def with_init(program, kill_seconds=KILL_SECONDS):
    """What to put before a node's command, for its sandboxes to have that program as init."""
    return with_overrides(
        {
            "nodeagent.init.PROGRAM": program,
            "nodeagent.supervisor.processes.init_link.KILL_SECONDS": kill_seconds,
        }
    )


def hostile_init(directory):
    source = Path(__file__).with_name("hostile_init.c")
    compile_init(program := directory / "hostile", ["-static"], [source])
    return program


def sanitized_init(directory):
    """Any fault ends it. The sanitizers' libraries are in the node's /usr, which sandboxes see."""
    flags = ["-O1", "-g", "-no-pie", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    compile_init(program := directory / "sanitized", flags)
    return program
