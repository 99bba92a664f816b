"""This package serves the supervisor's gRPC API, and its metrics.

`server` listens, and each `*_service` module implements one service of proto/nodeagent/v1. Every
method declares its permission and its subject with `rpc.rpc`, and `authorizer` enforces them.
`call_limits` bounds what one team's calls may hold, and `views` says what a caller is shown.
"""
