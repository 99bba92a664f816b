"""The addresses that this network namespace answers to."""

import psutil

from nodeagent.model.hosts import IPAddress, as_address


def own_addresses() -> frozenset[IPAddress]:
    entries = (entry for entries in psutil.net_if_addrs().values() for entry in entries)
    found = (as_address(entry.address.partition("%")[0]) for entry in entries)
    return frozenset(address for address in found if address)
