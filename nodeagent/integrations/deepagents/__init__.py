"""A sandbox backend for LangChain's deepagents. docs/deepagents.md is the guide.

backends.py    is the backend, over the blocking client and over the async one
commands.py    turns a command's events into one response
transfers.py   reports the failure of one file in a batch
"""

from nodeagent.integrations.deepagents.backends import AsyncNodeagentSandbox, NodeagentSandbox

__all__ = ["AsyncNodeagentSandbox", "NodeagentSandbox"]
