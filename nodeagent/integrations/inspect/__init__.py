"""Gives Inspect the sandbox type `nodeagent`. docs/inspect.md is the guide.

Inspect imports this package whenever it looks for any extension, whatever its own version. So
`provider` and `config` load no gRPC and use only old parts of Inspect, and the other modules are
loaded when a task first asks for such a sandbox.

    provider.py      has the hooks that Inspect calls
    templates.py     turns Inspect's config, or that of config.py, into a launch
    run.py           holds the client and the sandboxes of one run
    environment.py   is one sample's sandbox
    labels.py        marks whose a sandbox is, and cleanup.py stops those that a run has left
"""

from nodeagent.integrations.inspect.config import NodeagentConfig
from nodeagent.integrations.inspect.provider import NodeagentProvider

__all__ = ["NodeagentConfig", "NodeagentProvider"]
