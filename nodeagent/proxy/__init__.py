"""The proxy is the unprivileged process that alone parses what sandboxes send.

The supervisor hands it each sandbox's listening sockets and rules (see `ipc.proxy`), so the socket
on which a connection arrives tells whose it is. Each part imports only those below it:

    service/       starts the process, and follows the supervisor's messages
    inbound/       accepts a connection, and learns its destination and its protocol
    http/          relays HTTP/1 and HTTP/2, and judges each request
    tunnel.py      relays bytes that the proxy does not parse
    own_origin.py  stands in for an origin that is in the client's own sandbox
    origin.py      judges a destination, and holds the connection to it
    context.py     holds what one sandbox's connections share
    dialer.py      looks names up and opens connections
    own_dialer.py  gets connections into a sandbox from the supervisor
    credentials/   puts secrets into requests, and masks them in replies
    tokens/        counts models' tokens, and keeps a sandbox to its budget
    dns/           answers a sandbox's DNS queries
    tls/           speaks TLS, and issues certificates
    refusals.py    defines the errors that become the proxy's own replies
    traffic.py     counts verdicts and bytes
    parsers/       parses HTTP/1 and a client's first bytes, without I/O
    transport/     reads and writes sockets, fairly among sandboxes
"""
