"""Reads agents' policies so that a large one is decoded at the cost of whoever needs it."""

from nodeagent.supervisor.storage.storage import Storage
from nodeagent.supervisor.volume.policies import Latest
from nodeagent.supervisor.volume_steps import step


async def latest_policy(storage: Storage, agent: str) -> Latest:
    quick = await storage.run(storage.policies.latest_if_quick, agent)
    return quick or await step(storage.policies.latest, agent)
