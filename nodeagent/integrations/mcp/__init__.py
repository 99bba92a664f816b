"""This package is `nodeagent mcp`, an MCP server that gives an assistant one sandbox.

`server` speaks the protocol, `tools` does what the assistant asks, and `keeper` keeps a sandbox
alive for them. `instructions` and `excerpts` make the text that the assistant reads.
"""
