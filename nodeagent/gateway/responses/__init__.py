"""OpenAI's Responses API. A model is a harness, a conversation a session, and a response a turn.

A session's record is already in this API's shape, so little is translated.

    routes.py       has the routes, and turns.py makes their calls to the node
    parameters.py   decides what a request may ask
    views.py        shows a turn as a response, under an id from ids.py
"""

from nodeagent.gateway.responses.routes import application

__all__ = ["application"]
