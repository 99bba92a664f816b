"""E2B's dialect, so that code written for its SDK runs on a node. docs/e2b.md is the guide.

E2B has two servers. Its REST API manages sandboxes and takes an API key; here that is `lifecycle`.
A daemon in each sandbox, envd, runs commands and handles files and takes that sandbox's token; here
no such daemon exists, and `processes`, `filesystem` and `transfers` answer for it with API calls.
`routing` tells the two apart, and `access` checks every request.
"""

from nodeagent.gateway.e2b.routing import application, target_of

__all__ = ["application", "target_of"]
