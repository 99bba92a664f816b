"""This package knows the files on the volume. docs/volume.md has their layout.

    layout.py        says where each thing lies, and checks the volume's format
    writes.py        writes files so that a crash cannot leave them half done
    lookups.py       has an NFS client look a path up anew
    journal.py       appends JSON lines while others read them
    liveness.py      tells which supervisors are still alive
    leases.py        gives a session one holder at a time
    agents.py        keeps an agent's uid and directories; policies.py keeps its policy
    marks.py         notes who is using a directory; agent_use.py does so for an agent's files
    images.py        keeps images; layers.py stores each layer once
    saved.py         describes saved files; snapshots.py and hibernated.py keep the two kinds
    team_sizes.py    reads how much a team keeps
    halt.py          stores the emergency halt
    results.py       keeps the records of sandboxes; spool.py keeps the output of one
    usage.py         keeps what sandboxes have used over time
    requests.py      notes which request ids have been used
    last_config.py   stores the config that each node last ran with
    partials.py      finds the partial files that dead supervisors have left
    sweeps.py        has nodes take turns at going through the whole volume
    space.py         says how full the volume is
    uids.py          lends host uids to sandboxes that have no agent

Any number of supervisors may share a volume, which may be NFS. So it holds plain files that are
appended to or put in place whole, and nothing depends on a lock. Every function here may block.
"""
