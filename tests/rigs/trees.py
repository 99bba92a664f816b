"""Describes a tree from inside a sandbox, so that two can be compared."""

import json
import subprocess
import sys

_DESCRIBE = """
import hashlib, json, os, stat, sys
found, names = {}, {}
def visit(path):
    status = os.lstat(path)
    mode, content = status.st_mode, None
    if stat.S_ISLNK(mode):
        content = os.readlink(path)
    elif stat.S_ISREG(mode) and mode & 0o400:
        with open(path, "rb") as file:
            content = hashlib.sha256(file.read()).hexdigest()
    elif stat.S_ISDIR(mode) and mode & 0o500 == 0o500:
        for name in sorted(os.listdir(path)):
            visit(f"{path}/{name}")
    is_file = stat.S_ISREG(mode)
    first = names.setdefault((status.st_dev, status.st_ino), path) if is_file else None
    found[path] = [stat.filemode(mode), content, status.st_size if is_file else None, first]
for top in sys.argv[1:]:
    for name in sorted(os.listdir(top)):
        visit(f"{top}/{name}")
print(json.dumps(found))
"""


def tree_of(sandbox, *tops):
    """Gives each path's mode, content, size, and the first of its names if it has hard links."""
    result = sandbox.exec(
        ["python3", "-I", "-S", "-c", _DESCRIBE, *(tops or ["/workspace", "/home/agent"])]
    )
    assert result.exit_code == 0, result.stderr.decode()
    return json.loads(result.stdout)


def tree_on_host(top):
    """Is `tree_of(sandbox, ".")` for a directory of the host."""
    command = [sys.executable, "-I", "-S", "-c", _DESCRIBE, "."]
    return json.loads(subprocess.run(command, cwd=top, capture_output=True, check=True).stdout)


def sh(sandbox, script):
    """The output of a script that must succeed."""
    result = sandbox.shell(f"set -e\n{script}")
    assert result.exit_code == 0, result
    return result.stdout.decode().strip()
