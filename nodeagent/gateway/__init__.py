"""This package is `nodeagent gateway`, an HTTP server that is an ordinary client of the nodes.

It speaks two dialects, each in a folder of its own: OpenAI's Responses API and E2B's API. The files
beside them hold what both share, which is the config, the keys, the bounds and the server.

It keeps no state. Ids and labels on the nodes say what belongs to whom, so a gateway can restart,
or run twice. Each key acts as one agent, and every call to a node names or checks that agent.
"""
