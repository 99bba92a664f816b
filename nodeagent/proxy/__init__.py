"""The runtime proxy: the unprivileged process that alone parses what sandboxes send.

The supervisor hands it each sandbox's listening sockets and policy (`model.proxy_messages`), so a
connection's sandbox is known from the socket it arrived on.

    service.py     the process, and its talk with the supervisor
    tenant.py      one sandbox: its listeners, connections and limits
    gateway.py     one connection that speaks the HTTP proxy protocol
    dialer.py      from a name to a judged, connected socket
    tunnel.py      CONNECT: bytes both ways, untouched
    forward.py     plain HTTP: one request and its reply
    http1.py       HTTP/1 messages, with no I/O
"""
