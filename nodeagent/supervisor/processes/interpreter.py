"""How to start another of nodeagent's processes with an empty environment."""

import os
import sys

_BOOT = (
    "import os, runpy, sys; sys.path[:] = sys.argv.pop().split(os.pathsep); del sys.argv[0]; "
    "runpy.run_module(sys.argv[0])"
)


def python_command(module: str, *arguments: str) -> tuple[str, ...]:
    search_path = os.pathsep.join(map(os.path.abspath, sys.path))
    python = (*_loader(), sys.executable, "-I", "-S", "-X", "utf8")
    return (*python, "-c", _BOOT, module, *arguments, search_path)


def _loader() -> list[str]:
    """A command can execute /proc/self/exe, which is then the launcher's (CVE-2019-5736).

    Rootless, that may be a Python that the sandbox's uid owns. Started through the dynamic loader,
    it is the loader, which is root's.
    """
    if os.geteuid() == 0 or os.stat(sys.executable).st_uid != os.geteuid():
        return []
    with open("/proc/self/maps") as maps:
        paths = (line.split()[-1] for line in maps)
        return [path for path in paths if os.path.basename(path).startswith("ld-")][:1]
