"""Carries HTTP and WebSockets to a server on a port in a sandbox, for whoever has its token.

Each request gets a connection of its own, and the server is treated as hostile: what it sends is
parsed, bounded and written anew.

    forwarding.py   checks a request, and hands it to http.py or websocket.py
    request.py      holds what those two need, and writes the request's head
    headers.py      says what either side may see of the other's headers
    connection.py   reads and writes the connection into the sandbox
"""

from nodeagent.gateway.e2b.ports.forwarding import forward

__all__ = ["forward"]
