"""A developer with an empty home and a repository, and the hooks that an agent tries to plant."""

import contextlib

from tests.repository.conftest import on_host
from tests.rigs.accounts import NODEAGENT, ORDINARY_UID, account
from tests.rigs.volumes import contents_of, paths_in

KEY = "made-up-key-0123456789"
SECRET = "s3cret"

_START = f"""
git config --global user.name 'Ada "A" L'; git config --global user.email ada@example.com
git config --global init.defaultBranch main; git config --global protocol.file.allow always
git init -q lib; git -C lib commit -qm one --allow-empty
git init -q repo; cd repo; echo a >a; git submodule -q add ../lib sub; git add a; git commit -qm one
git config extensions.worktreeConfig true; git worktree add -q ../other
git init -q nested; git -C nested commit -qm one --allow-empty; echo nested >.git/info/exclude
echo TOKEN={SECRET} >.env
"""
FUNCTIONS = r"""
hook() { mkdir -p $(dirname $1); printf '#!/bin/sh\ntouch $HOME/ran\n' >$1; chmod +x $1; }
setting() { hook planted/post-commit; printf '[core]\nhooksPath=%s\n' $PWD/planted >>$1; }
copy() { rm -rf /tmp/$$; cp -r $1 /tmp/$$; mv /tmp/$$ $2; hook $2/hooks/post-commit; }
"""
WAYS = {
    "hook .git/hooks/post-commit": "repo",
    "setting .git/config": "repo",
    "setting .git/config.worktree": "repo",
    "mv .git/hooks .git/old; hook .git/hooks/post-commit": "repo",
    "copy .git .git/copy; echo copy >.git/commondir": "repo",
    "mv .git .old && copy .old .git": "repo",
    "hook .git/modules/sub/hooks/post-commit": "repo/sub",
    "setting .git/modules/sub/config": "repo/sub",
    "copy .git/modules/sub .git/modules/b; echo 'gitdir: ../.git/modules/b' >sub/.git": "repo/sub",
    "hook nested/.git/hooks/post-commit": "repo/nested",
    "mv nested old && mkdir nested && copy old/.git nested/.git": "repo/nested",
    "setting .git/worktrees/other/config.worktree": "other",
    "copy .git .git/again; echo ../../again >.git/worktrees/other/commondir": "other",
}
"""Each way is enough to have the next commit in that checkout run a hook."""
OF_EDITORS = (".vscode/tasks.json", ".claude/settings.json", ".codex/a", ".mcp.json", ".envrc")
PLANT = FUNCTIONS + "\n".join([*WAYS, *(f"hook {each}" for each in OF_EDITORS), ""])
CHECKOUTS = ("repo", "repo/sub", "repo/nested", "other")


class Developer:
    def __init__(self, user):
        self.account = user
        self.home = user.home
        self.repo = user.home / "repo"
        self.env = user.env | {"PATH": f"{user.directory('bin')}:/usr/bin:/bin", "LANG": "C.UTF-8"}
        (self.home / "bin/nodeagent").symlink_to(NODEAGENT)
        self.host(_START, self.home)

    def host(self, script, cwd=None):
        return on_host(self.account.uid, cwd or self.repo, f"export HOME={self.home}\n{script}")

    def cli(self, *arguments, env=None, cwd=None):
        return self.account.cli(*arguments, env=self.env | (env or {}), cwd=cwd or self.repo)

    def hooks_that_run(self):
        """Commits in each checkout, and returns those in which a hook ran."""
        commit = "git commit -q --allow-empty -m host 2>/dev/null; rm ~/ran 2>/dev/null && echo"
        lines = (f"(set +e; cd {each}; {commit} {each}) || true" for each in CHECKOUTS)
        return self.host("\n".join(lines), self.home).split()

    def has(self, path):
        return (self.repo / path).exists()

    def files_with(self, text):
        stored = contents_of(paths_in(self.home))
        return [path for path, data in stored.items() if text.encode() in data]


@contextlib.contextmanager
def developer():
    with account(ORDINARY_UID, delegated=True) as user:
        yield Developer(user)
