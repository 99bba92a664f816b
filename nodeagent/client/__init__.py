"""This package is the Python client of a node's API, for blocking code and for asyncio.

The package `asynchronous` is the source of both clients, and `./dev generate` derives the package
`blocking` from it. Only their `transport` modules are written twice. The modules beside those two
packages serve both: they find nodes, build requests, read responses and handle local files.
"""
