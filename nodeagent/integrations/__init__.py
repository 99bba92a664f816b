"""These plug-ins let other tools use nodeagent. Each is a client, and needs an extra of its own.

mcp/          is `nodeagent mcp`, which gives an assistant a sandbox
inspect/      is a sandbox type for Inspect's evaluations
deepagents/   is a backend for LangChain's deepagents
"""
