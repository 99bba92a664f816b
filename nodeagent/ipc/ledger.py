"""The ledger is a file in memory in which a proxy keeps each sandbox's tokens, as it counts them.

A proxy reports in batches. If it dies, the supervisor reads here what it had not yet reported.
"""

import os
import struct

from msgspec.structs import astuple

from nodeagent.ipc.proxy import Tokens

_ENTRY = struct.Struct("4Q")


def write(fd: int, slot: int, tokens: Tokens) -> None:
    os.pwrite(fd, _ENTRY.pack(*astuple(tokens)), slot * _ENTRY.size)


def read(fd: int, slot: int) -> Tokens:
    entry = os.pread(fd, _ENTRY.size, slot * _ENTRY.size)
    return Tokens(*_ENTRY.unpack(entry)) if len(entry) == _ENTRY.size else Tokens()
