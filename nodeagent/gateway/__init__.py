"""This package is `nodeagent gateway`, an HTTP server that is an ordinary client of the nodes.

It keeps no state. Ids and labels on the nodes say what belongs to whom, so a gateway can restart,
or run twice. Each key acts as one agent, and every call to a node names or checks that agent.

    server.py        listens and serves; config.py and keys.py read what it is given
    connections.py   bounds connections; handshakes.py bounds those that are still setting up TLS
    app.py           sends each request to its dialect, with what context.py holds
    responses/       is OpenAI's Responses API
    e2b/             is E2B's API
    bodies.py        reads a request's body within bounds
    streams.py       stops work and responses when their client leaves
    errors.py        has the refusals, and answering.py puts them into a dialect's shape
"""
