"""A sandbox's life in the supervisor: decide, admit, build, run, account, tear down.

    host.py         what the node learns about its machine, once
    planner.py      the pure step from a request to a plan (limits, filesystem, egress_plan)
    node.py         every sandbox of the node: admission, request ids, retention
    pool.py         sandboxes that are built before they are asked for
    sandbox.py      one sandbox, from its plan to its outcome
    backend.py      what bubblewrap.py and gvisor.py are: each has the launcher build a jail
    commands.py     the commands in a live sandbox, and command.py the streams of one
    tightening.py   what a new policy means for a live sandbox
    storage.py      the volume, with a session's lease (tenure.py) and the disk limit (quota.py)

Nothing here knows of gRPC.
"""
