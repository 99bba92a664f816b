"""The session handles of both clients, under the import path that version 0.1.0 gave them."""

from nodeagent.client.asynchronous import AsyncSession
from nodeagent.client.blocking import Session

__all__ = ["AsyncSession", "Session"]
