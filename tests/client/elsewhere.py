"""Runs the command line as if on another system: `python elsewhere.py PLATFORM ARGUMENT...`.

It hides the modules and names that the system lacks, and first imports every module of nodeagent
that needs no extra. The libraries are loaded beforehand, since their ports are not under test.
"""

import importlib
import os
import pkgutil
import signal
import socket
import sys

platform = sys.argv.pop(1)
for library in ("click", "grpc", "msgspec", "rich.console", "rich.table", "tarfile", "tempfile"):
    importlib.import_module(library)

MISSING = {os: ["pipe2", "O_PATH", "pidfd_open", "memfd_create", "sched_getaffinity"]}
if platform == "win32":
    sys.modules |= dict.fromkeys(["termios", "tty", "pty", "fcntl", "resource", "pwd", "grp"])
    MISSING[os] += ["geteuid", "getuid", "fork", "O_CLOEXEC", "O_NONBLOCK", "O_NOFOLLOW"]
    MISSING[signal] = ["SIGWINCH", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGPIPE", "SIGKILL"]
    MISSING[socket] = ["AF_UNIX"]
    os.O_BINARY = 0
for module, names in MISSING.items():
    for name in names:
        delattr(module, name)
sys.platform = platform

package = importlib.import_module("nodeagent")
for found in pkgutil.walk_packages(package.__path__, "nodeagent."):
    if found.name.split(".")[1] not in ("gateway", "integrations"):
        importlib.import_module(found.name)
importlib.import_module("nodeagent.__main__").main()
