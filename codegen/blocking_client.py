"""Derives nodeagent/client/blocking from nodeagent/client/asynchronous, with unasync."""

import re
import subprocess
import sys
from pathlib import Path

import unasync

_HAND_WRITTEN = ("__init__.py", "transport.py")
_RENAMED = {"asynchronous": "blocking", "aclosing": "closing", "anext": "next"}
_HEADER = "# Generated from ../asynchronous/{} by `./dev generate`. Edit that file.\n"


def write(checkout: Path, output: Path) -> None:
    source, target = (
        checkout / "nodeagent/client/asynchronous",
        output / "nodeagent/client/blocking",
    )
    files = [each for each in sorted(source.glob("*.py")) if each.name not in _HAND_WRITTEN]
    for stale in (each for each in target.glob("*.py") if each.name not in _HAND_WRITTEN):
        stale.unlink()
    names = {name for each in files for name in re.findall(r"\w*Async[A-Z]\w*", each.read_text())}
    renamed = _RENAMED | {name: name.replace("Async", "") for name in names}
    unasync.unasync_files(map(str, files), [unasync.Rule(str(source), str(target), renamed)])
    written = [target / each.name for each in files]
    for path in written:
        path.write_text(_HEADER.format(path.name) + path.read_text().replace("grpc.aio.", "grpc."))
    # The shorter code sorts, wraps and delegates differently.
    for command in (
        ["check", "--fix-only", "--unsafe-fixes", "--select=C416,I,F811,SIM117,UP028"],
        ["format"],
    ):
        settings = ["--quiet", "--no-cache", "--config", checkout / "pyproject.toml"]
        ruff = [sys.executable, "-m", "ruff", *command]
        subprocess.run([*ruff, *map(str, [*settings, *written])], check=True, cwd=checkout)
