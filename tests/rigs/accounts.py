"""The people who run nodeagent in the tests: root, and ordinary users with or without a cgroup."""

import contextlib
import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from nodeagent.supervisor.cgroups.own import own_cgroup
from nodeagent.supervisor.cgroups.v2 import LEAF

NODEAGENT = str(Path(sys.executable).with_name("nodeagent"))
ORDINARY_UID = 54321


class Account:
    def __init__(self, uid, home, cgroup):
        self.uid = uid
        self.home = home
        self.cgroup = cgroup
        # On v2, where a node would otherwise move them before the next one could join.
        self.shell_cgroup = cgroup.child(LEAF) if cgroup and cgroup.version == 2 else cgroup
        if self.shell_cgroup is not cgroup:
            self.shell_cgroup.create()
        self.env = {
            "PATH": os.environ["PATH"],
            "HOME": str(home),
            "XDG_RUNTIME_DIR": str(self.directory("run")),
            "PYTHONDONTWRITEBYTECODE": "1",
            "SUPERVISORS_SECRET": "must-not-leak",
        }

    def directory(self, name=None):
        """A new one, which only this account may enter."""
        path = self.home / (name or secrets.token_hex(4))
        path.mkdir(mode=0o700)
        os.chown(path, self.uid, self.uid)
        return path

    def file(self, path, content):
        """Text, or anything else as JSON."""
        path.write_text(content if isinstance(content, str) else json.dumps(content))
        os.chown(path, self.uid, self.uid)
        return path

    def wrap(self, command):
        if self.uid == 0:
            return [*map(str, command)]
        script = Path(__file__).with_name("as_user.py")
        joins = self.shell_cgroup.join_files() if self.shell_cgroup else ()
        return [*map(str, [sys.executable, script, self.uid, *joins, "--", *command])]

    def start(self, *arguments, env=None, before=(), program=NODEAGENT, **options):
        command = [*before, *self.wrap([program, *arguments])]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        options = {"cwd": self.home, "text": True, **pipes, **options}
        return subprocess.Popen(command, env=self.env | (env or {}), **options)

    def cli(self, *arguments, input="", **options):
        with self.start(*arguments, **options) as process:
            try:
                stdout, stderr = process.communicate(input)
            finally:
                process.kill()
        assert "Traceback" not in stderr, stderr
        return subprocess.CompletedProcess(arguments, process.returncode, stdout, stderr)


@contextlib.contextmanager
def account(uid, *, delegated=False):
    home = Path(tempfile.mkdtemp(prefix="na"))
    os.chown(home, uid, uid)
    cgroup = delegate(uid) if delegated else None
    try:
        yield Account(uid, home, cgroup)
    finally:
        shutil.rmtree(home)
        if cgroup:
            cgroup.remove()


def delegate(uid):
    """A child of our own cgroup, given to the user as systemd would give it."""
    own = own_cgroup()
    own.prepare_for_children()
    cgroup = own.child(f"test-user-{secrets.token_hex(4)}")
    cgroup.create()
    for directory in cgroup.directories:
        for name in (".", "tasks", "cgroup.procs", "cgroup.subtree_control", "cgroup.threads"):
            with contextlib.suppress(FileNotFoundError):
                os.chown(f"{directory}/{name}", uid, uid)
    return cgroup
