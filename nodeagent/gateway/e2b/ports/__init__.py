"""Carries HTTP and WebSockets to a server on a port in a sandbox, for whoever has its token.

Each request gets a connection of its own, and the server is treated as hostile: what it sends is
parsed, bounded and written anew. `headers` says what either side may see of the other's headers.
"""

from nodeagent.gateway.e2b.ports.forwarding import forward

__all__ = ["forward"]
