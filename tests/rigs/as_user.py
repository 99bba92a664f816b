"""Usage: as_user.py UID [CGROUP_FILE...] -- COMMAND...

Runs a command as an ordinary user, in the given cgroups. The checkout and its Python may lie in
root's home, so directories that the user could not search are opened up, in a mount namespace.
"""

import os
import sys
from pathlib import Path

from nodeagent.linux import syscalls


def open_up(needed):
    while closed := next(
        (up for path in needed for up in reversed(path.parents) if not up.stat().st_mode & 1), None
    ):
        inside = {path.relative_to(closed).parts[0] for path in needed if closed in path.parents}
        trees = {name: syscalls.open_tree(os.open(closed / name, os.O_PATH)) for name in inside}
        syscalls.mount("tmpfs", str(closed), 0, "mode=755")
        for name, tree in trees.items():
            (closed / name).mkdir()
            syscalls.move_mount(tree, str(closed / name))


def main():
    divide = sys.argv.index("--")
    uid, cgroup_files, command = int(sys.argv[1]), sys.argv[2:divide], sys.argv[divide + 1 :]
    for path in cgroup_files:
        Path(path).write_text("0")
    syscalls.unshare(syscalls.CLONE_NEWNS)
    syscalls.mount("none", "/", syscalls.MS_REC | syscalls.MS_SLAVE)
    checkout = Path(__file__).resolve().parents[2]
    open_up([checkout, Path(sys.prefix).resolve(), Path(sys.base_prefix).resolve()])
    if not checkout.stat().st_mode & 1:
        open_up(
            [
                checkout / name
                for name in (".venv", ".cache", "nodeagent", "bwrap-profiles")
                if (checkout / name).exists()
            ]
        )
    os.setgroups([])
    os.setresgid(uid, uid, uid)
    os.setresuid(uid, uid, uid)
    os.execvp(command[0], command)


if __name__ == "__main__":
    main()
