"""OpenAI's Responses API. A model is a harness, a conversation a session, and a response a turn.

A session's record is already in this API's shape, so little is translated. `parameters` decides
what a request may ask, `ids` and `views` map a turn to a response, and `routes` makes the calls.
"""

from nodeagent.gateway.responses.routes import application

__all__ = ["application"]
