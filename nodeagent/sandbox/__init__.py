"""A sandbox's life in the supervisor: decide, admit, build, run, account, tear down.

    host.py         what the node learns about its machine, once
    planner.py      the pure step from a request to a plan (with limits.py and filesystem.py)
    node.py         every sandbox of the node: admission, request ids, retention
    sandbox.py      one sandbox, from its plan to its outcome
    bubblewrap.py   the backend, which has the launcher build and enter a sandbox
    command.py      one running command and its streams

Nothing here knows of gRPC.
"""
