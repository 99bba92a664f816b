"""This package serves the supervisor's gRPC API, and its metrics.

Each `*_service` module implements one service of proto/nodeagent/v1. The rest serve them all:

    server.py         listens, with the certificates of tls.py
    rpc.py            declares an RPC with one of permissions.py and one of subjects.py
    authorizer.py     enforces those, for the caller that callers.py has identified
    call_limits.py    bounds what one team's calls may hold
    requests.py       reads requests into the model
    views.py          says what a caller is shown; enums.py keeps new values from old callers
    port_forward.py   carries a forwarded connection
    metrics.py        serves /metrics
"""
