"""What the supervisor tells the launcher of leases, on a socket that no launch queues on."""

from nodeagent.ipc.launcher import Message


class Deadlines(Message, frozen=True):
    """This gives the deadline of every `Build` that has one, and replaces the message before it.

    It may name a `Build` that the launcher has yet to read.
    """

    by_token: dict[int, float]
