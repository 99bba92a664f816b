"""These are the harnesses that `code` can open: claude.py, codex.py, gemini.py and opencode.py.

base.py says what each must tell `code`, and installs.py finds or makes its install.
"""

from nodeagent.cli.code.harnesses.base import Harness
from nodeagent.cli.code.harnesses.claude import Claude
from nodeagent.cli.code.harnesses.codex import Codex
from nodeagent.cli.code.harnesses.gemini import Gemini
from nodeagent.cli.code.harnesses.opencode import OpenCode

HARNESSES: dict[str, type[Harness]] = {
    each.name: each for each in (Claude, Codex, Gemini, OpenCode)
}
