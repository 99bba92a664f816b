"""Every adapter, by the kind of its harness."""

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
