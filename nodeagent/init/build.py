"""Compiles init. It imports nothing of nodeagent, since it runs before that is installed."""

import os
import shlex
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

SOURCES = sorted(Path(__file__).parent.glob("*.c"))

_CHECKS = ("-std=gnu11", "-Wall", "-Wextra", "-Wshadow", "-Wvla", "-Werror")
# Static, because an image may have another C library, or none.
_RELEASE = ("-O2", "-fPIE", "-static-pie", "-s", "-fstack-protector-strong", "-Wl,--gc-sections")
_REMEDY = (
    "nodeagent needs a C compiler and the static C library to build its init; on Debian or Ubuntu, "
    "run: apt-get install gcc libc6-dev. The client alone needs neither: "
    "pip install ./packaging/client"
)


def compile_init(
    output: Path, flags: Sequence[str] = _RELEASE, sources: Sequence[Path] = SOURCES
) -> None:
    """Uses the compiler that $CC names, or else `cc`. Exits with a message if that fails."""
    compiler = shlex.split(os.environ.get("CC") or "cc")
    partial = output.with_name(f"{output.name}.{os.getpid()}")
    try:
        subprocess.run([*compiler, *_CHECKS, *flags, "-o", partial, *sources], check=True)
    except OSError as error:
        sys.exit(f"error: cannot run {compiler[0]}: {error.strerror}. {_REMEDY}")
    except subprocess.CalledProcessError:
        sys.exit(f"error: {compiler[0]} failed, as it says above. {_REMEDY}")
    partial.replace(output)


if __name__ == "__main__":
    compile_init(Path(sys.argv[1]))
