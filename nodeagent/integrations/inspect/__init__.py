"""Gives Inspect the sandbox type `nodeagent`. docs/inspect.md is the guide.

Inspect imports this package whenever it looks for any extension, whatever its own version. So
`provider` and `config` load no gRPC and use only old parts of Inspect, and the other modules are
loaded when a task first asks for such a sandbox.
"""

from nodeagent.integrations.inspect.config import NodeagentConfig
from nodeagent.integrations.inspect.provider import NodeagentProvider

__all__ = ["NodeagentConfig", "NodeagentProvider"]
