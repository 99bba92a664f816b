"""This package has one adapter for each kind of harness, and base.py says what an adapter is.

json_rpc.py is shared by Codex and the Agent Client Protocol, on which gemini.py and opencode.py
are presets. flags.py reads a harness's `command`. docs/harnesses.md says how to add an adapter.
"""

from nodeagent.model.spec import HarnessKind
from nodeagent.supervisor.sessions.harnesses.acp import Acp
from nodeagent.supervisor.sessions.harnesses.base import Adapter
from nodeagent.supervisor.sessions.harnesses.claude import Claude
from nodeagent.supervisor.sessions.harnesses.codex import Codex
from nodeagent.supervisor.sessions.harnesses.command import Command
from nodeagent.supervisor.sessions.harnesses.gemini import Gemini
from nodeagent.supervisor.sessions.harnesses.opencode import OpenCode

ADAPTERS: dict[HarnessKind, type[Adapter]] = {
    HarnessKind.CODEX: Codex,
    HarnessKind.CLAUDE: Claude,
    HarnessKind.COMMAND: Command,
    HarnessKind.ACP: Acp,
    HarnessKind.GEMINI: Gemini,
    HarnessKind.OPENCODE: OpenCode,
}
