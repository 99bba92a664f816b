"""A sandbox backend for LangChain's deepagents. docs/deepagents.md is the guide."""

from nodeagent.integrations.deepagents.backends import AsyncNodeagentSandbox, NodeagentSandbox

__all__ = ["AsyncNodeagentSandbox", "NodeagentSandbox"]
