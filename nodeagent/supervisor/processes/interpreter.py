"""How to start another of nodeagent's processes with an empty environment."""

import os
import sys

_BOOT = (
    "import os, runpy, sys; sys.path[:] = sys.argv.pop().split(os.pathsep); del sys.argv[0]; "
    "runpy.run_module(sys.argv[0])"
)


def python_command(module: str, *arguments: str) -> tuple[str, ...]:
    search_path = os.pathsep.join(map(os.path.abspath, sys.path))
    python = (sys.executable, "-I", "-S", "-X", "utf8")
    return (*python, "-c", _BOOT, module, *arguments, search_path)
