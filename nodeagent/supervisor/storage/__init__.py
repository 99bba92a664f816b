"""This package lets code on the event loop use the volume, whose own functions all block.

storage.py           runs those functions in threads, and runs tools on what sandboxes have written
threads.py           shares those threads out
lease_keeper.py      renews the leases of sessions
space_watch.py       follows the volume's free space
walks.py             measures directories, each once for all who ask
activity.py          tells whether a sandbox may have written
quota.py             holds a sandbox to its disk limit, and the volume to its floor
auditing.py          keeps a change and its audit row together through a crash
policies.py          reads a large policy at its user's cost
writable_layers.py   keeps what sandboxes write over their images
sharing.py           warns of a workspace whose users' file locks do not hold
cache_dir.py         opens the node's own directory for layers
"""
