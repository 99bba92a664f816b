"""The harnesses that `code` can open. base.py says what one must tell, and installs.py finds it."""

from nodeagent.cli.code.harnesses.base import Harness
from nodeagent.cli.code.harnesses.claude import Claude
from nodeagent.cli.code.harnesses.codex import Codex

HARNESSES: dict[str, type[Harness]] = {each.name: each for each in (Claude, Codex)}
