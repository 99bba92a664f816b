"""The runtime proxy: the unprivileged process that alone parses what sandboxes send.

The supervisor hands it each sandbox's listening sockets and policy (`ipc.proxy`), so a
connection's sandbox is known from the socket it arrived on. A connection then goes:

    service.py, listeners.py      the process; one sandbox's listeners and limits
    listeners.py                   learn the destination, from a proxy request or from the redirect
    origin.py, dialer.py       judge it, and connect
    passage.py, sniffing.py    find out what the client speaks, and send it on to one of
      tunnel.py                  bytes both ways, untouched
      http1_relay.py             request by request (with exchange.py and http1.py)
      http2_relay.py             stream by stream
    inspection.py              judge a request, put secrets in, mask them in the reply

`resolver.py` answers DNS, and `context.py` holds what one sandbox's connections share.
"""
