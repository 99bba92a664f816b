"""This package is the Python client of a node's API, for blocking code and for asyncio.

The package `asynchronous` is the source of both clients, and `./dev generate` derives the package
`blocking` from it. Only their `transport` modules are written twice. These modules serve both:

    discovery.py      finds a node, or starts a private one
    endpoints.py      resolves an address to its nodes, and tls.py has the client's certificate
    placement.py      decides which node a call goes to
    calls.py          builds requests, and cancellation.py cancels calls from another thread
    results.py        reads responses; statuses.py reads errors; outcomes.py sums up several volumes
    transfer.py       is the local side of a copy, with uploads.py and unpacking.py
    saving.py         saves a stream in a local file
    sessions.py       keeps an import path of release 0.1.0 working
"""
