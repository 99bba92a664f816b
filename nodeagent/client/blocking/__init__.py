"""This package is the client for ordinary, blocking code. It runs no event loop.

Every module here but this one and `transport` is generated from the package `asynchronous`.
"""

from nodeagent.client.blocking.changes import Changes
from nodeagent.client.blocking.client import Client
from nodeagent.client.blocking.files import Files, Workspace
from nodeagent.client.blocking.process import Process
from nodeagent.client.blocking.sandbox import Sandbox
from nodeagent.client.blocking.session import Session
from nodeagent.client.results import Result

__all__ = ["Changes", "Client", "Files", "Process", "Result", "Sandbox", "Session", "Workspace"]
