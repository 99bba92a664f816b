"""Inside a sandbox, made-up addresses stand for names."""

import itertools
import zlib
from collections.abc import Iterable
from ipaddress import ip_network

from nodeagent.model.hosts import IPAddress
from nodeagent.model.listeners import NAMES_IPV4, NAMES_IPV6
from nodeagent.policy.steps import Steps

MAX_NAMES = 4096
_RANGES = {4: ip_network(NAMES_IPV4), 6: ip_network(NAMES_IPV6)}
_OFFSETS = _RANGES[4].num_addresses - 2


class AddressBook:
    """An address book maps one sandbox's names to made-up addresses, and back.

    An address follows from its name's hash, so one that a client kept still works after the proxy
    restarts.
    """

    def __init__(self) -> None:
        self._offsets: dict[str, int] = {}
        """This is each name's offset in the ranges. The least recently used comes first."""
        self._names: dict[int, str] = {}

    def expect(self, names: Iterable[str]) -> Steps[None]:
        """Gives these names their addresses before any is asked for."""
        for name in itertools.islice(names, MAX_NAMES):
            self._offset_of(name)
            yield

    def address_of(self, name: str, version: int) -> IPAddress:
        return _RANGES[version][self._offset_of(name)]

    def name_of(self, address: IPAddress) -> str | None:
        network = _RANGES[address.version]
        return self._names.get(int(address) - int(network[0])) if address in network else None

    def _offset_of(self, name: str) -> int:
        offset = self._offsets.pop(name, None)
        if offset is None:
            if len(self._offsets) == MAX_NAMES:
                del self._names[self._offsets.pop(next(iter(self._offsets)))]
            candidates = (1 + n % _OFFSETS for n in itertools.count(zlib.crc32(name.encode())))
            offset = next(each for each in candidates if each not in self._names)
        self._offsets[name], self._names[offset] = offset, name
        return offset
