"""This package holds the data that all share: specs, the config, statuses, plans and errors.

It also reads that data from files and converts it to and from the API's messages. It is part of
the client's distribution, so it must import on any operating system.

    spec.py           the sandbox spec; globs.py and labels.py have two of its fields
    config/           the node's config; secret_sources.py and upstream.py have parts of it
    profile.py        what a sandbox sees of the system, and may ask of the kernel
    plan.py           all that a launch sets up
    status.py         what a node reports about itself and its sandboxes
    changes.py, files.py, governance.py, images.py, sessions.py, snapshots.py, usage.py
                      what the calls of the API's other services return
    errors.py         the errors that cross the API
    enums.py          the base of the enums to which a later version may add values
    units.py, names.py, hosts.py, references.py
                      sizes and times, names on the volume, hosts, and images in registries
    document.py       reads YAML and JSON, which decode.py turns into these types
    wire.py           converts them to and from protobuf messages
    pausing.py        lets a thread give way in the middle of such work
    archives.py       how a copy's tar archive holds names, modes and links
    host_code.py      the files of a project that the host runs unasked
    listeners.py      the addresses inside every sandbox
    locations.py      the default paths of a node's socket, state and cache
"""
