"""The token client is the process that asks one OAuth server for tokens. It has no privilege.

The supervisor speaks no HTTP, and a proxy, which parses what sandboxes send, must not hold a client
secret that outlives every token.

messages.py   what it and the supervisor say to each other
__main__.py   gives up its privileges, and answers each request
grant.py      writes the request for a token and reads the reply, without I/O
"""
