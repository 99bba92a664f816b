"""The harnesses that `code` can open. base.py says what one must tell, and installs.py finds it."""

from nodeagent.cli.code.harnesses.base import Harness
from nodeagent.cli.code.harnesses.claude import Claude
from nodeagent.cli.code.harnesses.codex import Codex
from nodeagent.cli.code.harnesses.gemini import Gemini
from nodeagent.cli.code.harnesses.opencode import OpenCode

HARNESSES: dict[str, type[Harness]] = {
    each.name: each for each in (Claude, Codex, Gemini, OpenCode)
}
