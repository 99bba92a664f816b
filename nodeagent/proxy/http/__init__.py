"""This package relays the HTTP requests that the proxy can read.

Both versions share one inspection, so the same rules hold for each:

    inspection.py       judges a request, puts secrets in, and masks them in the reply
    metering.py         counts a model request's tokens, and holds it to the budget
    request_bodies.py   reads a request's whole body, where that is needed
    http1_relay.py      takes an HTTP/1 client's requests one after another
    http1_connection.py reads HTTP/1 messages from a connection
    exchange.py         streams one HTTP/1 request and its reply
    http2_relay.py      runs an HTTP/2 client's connection, and forwards each request
    http2_streams.py    passes on what follows a forwarded request's head, and its reply
    http2_messages.py   turns h2's events into heads and parts, and refusals into replies
    http2_endpoint.py   does the framing and flow control of one HTTP/2 connection
"""
