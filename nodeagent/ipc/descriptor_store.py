"""What the supervisor and the descriptor store say to each other.

Each request is answered in turn with a `Stored`. A descriptor goes by the store's number for it.
"""

from nodeagent.ipc.launcher import Message


class Keep(Message, frozen=True):
    """This has the store keep the descriptors that come with it."""


class Lend(Message, frozen=True):
    """This asks for copies of descriptors, which come with the answer."""

    numbers: list[int]


class Close(Message, frozen=True):
    """This has the store close descriptors."""

    numbers: list[int]


class Stored(Message, frozen=True):
    """This is every answer. To a `Keep` it gives the numbers, or none if the store is full."""

    numbers: list[int]


StoreRequest = Keep | Lend | Close
