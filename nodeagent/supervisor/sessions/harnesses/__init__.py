"""This package has one adapter for each kind of harness, and base.py says what an adapter is.

docs/harnesses.md says how to add one.
"""

from nodeagent.model.spec import HarnessKind
from nodeagent.supervisor.sessions.harnesses.base import Adapter
from nodeagent.supervisor.sessions.harnesses.claude import Claude
from nodeagent.supervisor.sessions.harnesses.codex import Codex
from nodeagent.supervisor.sessions.harnesses.command import Command

ADAPTERS: dict[HarnessKind, type[Adapter]] = {
    HarnessKind.CODEX: Codex,
    HarnessKind.CLAUDE: Claude,
    HarnessKind.COMMAND: Command,
}
