"""A directory of the host, on a node of each backend and on an ordinary user's."""

import os
import subprocess

import pytest

from tests.proxy.conftest import https, pki, secret_file, site_config  # noqa: F401
from tests.tiers.conftest import either, everywhere, nodes_by_backend  # noqa: F401

GIT = "git -c user.name=Ada -c user.email=ada@example.com -c init.defaultBranch=main"
_OWNER = 4321


class Project:
    """Under root's node it belongs to someone else, as a developer's checkout would."""

    def __init__(self, node, script="true"):
        self.node = node
        self.client = node.client
        self.uid = node.account.uid or _OWNER
        self.above = node.workspace()
        os.chown(self.above, self.uid, self.uid)
        for directory in (node.account.home, node.shared):
            directory.chmod(0o711)
        self.path = self.above
        self.host("mkdir repo")
        self.path = self.above / "repo"
        self.host(script)

    def host(self, script, cwd=None):
        """Runs a script outside, as the owner. It must succeed."""
        return on_host(self.uid, cwd or self.path, script)

    def spec(self, **more):
        return {"workspace": str(self.path), **more}

    def launch(self, **more):
        return self.client.launch(spec=self.spec(**more))

    def run(self, script, **more):
        """It must succeed."""
        result = self.node.sh(f"set -e\n{script}", self.spec(**more))
        assert result.exit_code == 0, result
        return result

    def names(self):
        return sorted(str(each.relative_to(self.path)) for each in self.path.rglob("*"))


def on_host(uid, cwd, script):
    enter = ["setpriv", f"--reuid={uid}", f"--regid={uid}", "--clear-groups"]
    env = {"PATH": "/usr/bin:/bin", "HOME": "/nonexistent", "GIT_CONFIG_NOSYSTEM": "1"}
    done = subprocess.run(
        [*enter, "bash", "-ec", script], cwd=cwd, env=env, capture_output=True, check=False
    )
    assert done.returncode == 0, done.stderr.decode(errors="replace")
    return done.stdout.decode(errors="surrogateescape").strip()


@pytest.fixture
def project(everywhere):  # noqa: F811
    yield Project(everywhere)
    everywhere.stop_sandboxes()
    for each in everywhere.client.held_changes():
        everywhere.client.changes(each.id).discard()


@pytest.fixture
def one_project(node):
    """For what does not depend on the backend."""
    return Project(node)


def which_succeed(sandbox, attempts):
    """Runs each in turn, and returns the names of those that succeeded."""
    lines = (f"({script}) >/dev/null 2>&1 && echo {name}" for name, script in attempts.items())
    return sandbox.shell("\n".join(lines)).stdout.decode().split()
