"""The base of the enums to which a later version of the API may add values."""

import enum
from typing import TYPE_CHECKING

UNKNOWN_VALUE = "unknown"


class _ListsKnownValues(enum.EnumType):
    """This metaclass leaves `UNKNOWN` out when an enum is listed or counted."""

    if not TYPE_CHECKING:  # mypy infers the type of a member only from the original methods.

        def __iter__(cls):
            return (each for each in super().__iter__() if each.value != UNKNOWN_VALUE)

        def __len__(cls):
            return super().__len__() - 1


class OpenEnum(enum.StrEnum, metaclass=_ListsKnownValues):
    """In an open enum, the member `UNKNOWN` stands for any value that a newer node has added.

    Only a client that reads a response makes that member. A loop over the enum skips it, so it is
    never a choice in a file or a label of a metric, and it cannot be sent in a message.
    """
