"""This package speaks TLS for the hosts whose requests the proxy must read.

The proxy is then the server to the sandbox, and the client to the origin:

    connection.py     runs TLS over a connection, in either role
    certificates.py   issues the certificates that the sandbox is shown
"""
