"""The files in a project that git, an editor, a shell or a harness runs without being asked.

A build file such as a Makefile or package.json is not among them, since it waits for a command.
"""

IN_A_GIT_DIR = ("hooks", "config", "config.worktree", "commondir")
"""Each of these holds a command, or leads git to another directory that does."""

IN_A_PROJECT = {
    ".claude": "Claude Code runs its hooks",
    ".codex": "Codex runs its hooks and servers",
    ".cursor": "Cursor runs its hooks and servers",
    ".devcontainer": "an editor runs its initializeCommand",
    ".devcontainer.json": "an editor runs its initializeCommand",
    ".dir-locals.el": "Emacs evaluates it",
    ".envrc": "direnv runs it",
    ".exrc": "Vim may run it",
    ".gemini": "Gemini CLI runs its hooks and servers",
    ".githooks": "git may run its hooks",
    ".gitmodules": "git fetches and runs what it names",
    ".husky": "git runs its hooks",
    ".idea": "JetBrains' editors run its tasks",
    ".lefthook.yml": "a git hook runs its commands",
    ".mcp.json": "harnesses start its servers",
    ".mise.toml": "mise runs its hooks",
    ".nvim.lua": "Neovim may run it",
    ".opencode": "OpenCode loads its plug-ins",
    ".pre-commit-config.yaml": "a git hook runs its commands",
    ".vscode": "VS Code runs its tasks",
    ".zed": "Zed runs its tasks and servers",
    "lefthook.yml": "a git hook runs its commands",
    "mise.toml": "mise runs its hooks",
    "opencode.json": "OpenCode starts its servers",
    "opencode.jsonc": "OpenCode starts its servers",
    "tui.json": "OpenCode loads the plug-ins that it names",
    "tui.jsonc": "OpenCode loads the plug-ins that it names",
}
"""This says why each counts, at the top of a project or in any of its directories."""

_IN_GIT = (*IN_A_GIT_DIR, "git-rebase-todo")
_GIT_DATA = ("objects", "refs", "logs", "lfs")


def why_it_runs(path: str) -> str:
    """Says why the host would run the file at that path in a project, or returns ""."""
    names = path.casefold().split("/")  # Some filesystems take .GIT for .git.
    if ".git" in names:
        inner = names[names.index(".git") + 1 :]
        if not inner:
            return "it leads git to a repository's hooks and config"
        is_sample = inner[-1].endswith(".sample")
        if inner[0] not in _GIT_DATA and not is_sample and any(name in _IN_GIT for name in inner):
            return "git runs what it holds or names"
        return ""
    if path.rpartition("/")[2] == "HEAD":
        return "it may make its directory a git repository, whose config holds commands"
    enclosed = f"/{path.casefold()}/"
    return next((why for name, why in IN_A_PROJECT.items() if f"/{name}/" in enclosed), "")
