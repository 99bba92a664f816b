"""E2B's dialect, so that code written for its SDK runs on a node. docs/e2b.md is the guide.

E2B has two servers. Its REST API manages sandboxes and takes an API key. A daemon in each sandbox,
envd, runs commands, handles files and takes that sandbox's token. Here no such daemon exists, and
the gateway answers for it with calls to the node.

    routing.py       tells the two servers apart, and both from a sandbox's ports
    access.py        checks every request's key or token; signatures.py checks signed URLs
    messages.py      reads requests and writes answers; unsupported.py lists what is refused
    lifecycle.py     creates, pauses and kills sandboxes; listing.py lists them
    specs.py         makes a sandbox's spec; network.py narrows its egress rules
    labels.py        keeps what the gateway knows of a sandbox, from which views.py describes it
    envd.py          is what envd's routes are given; connect.py is their protocol
    processes.py     runs commands and terminals
    filesystem.py    lists, makes, moves and removes files
    transfers.py     carries their content; uploads.py unwraps gzip and forms
    ports/           forwards HTTP and WebSockets to a server in a sandbox
"""

from nodeagent.gateway.e2b.routing import application, target_of

__all__ = ["application", "target_of"]
