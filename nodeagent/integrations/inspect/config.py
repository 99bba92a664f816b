"""The config of a sandbox as an object, for when the name of a spec file is not enough."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field


class NodeagentConfig(BaseModel, frozen=True, extra="forbid"):
    """This is what a task or a sample asks of its sandboxes. Inspect keeps it in its log."""

    spec: dict[str, Any] | Path = Field(default_factory=dict)
    """A mapping in the shape of a spec file, or the path of such a file."""
    agent: str = ""
    """The agent whose policy and team the sandboxes have."""

    def __hash__(self) -> int:
        """Inspect keys its tasks' set-up by config, and a dictionary has no hash."""
        spec = self.spec
        return hash((self.agent, frozenset(spec) if isinstance(spec, dict) else spec))
