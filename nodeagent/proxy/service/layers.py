"""This module compiles each distinct layer of rules once, however many sandboxes have it."""

import hashlib
import weakref
from collections.abc import Iterator

import msgspec

from nodeagent.ipc.proxy import EncodedLayer
from nodeagent.model.spec import Rule
from nodeagent.policy import layers
from nodeagent.policy.layers import CompiledRules
from nodeagent.policy.steps import Steps

_HASHED_AT_ONCE = 32 * 1024
_RULES = msgspec.msgpack.Decoder(list[msgspec.Raw])


class _Compilation:
    """Every sandbox that waits for a layer takes steps of its one compilation."""

    def __init__(self, rules: msgspec.Raw) -> None:
        self._steps = layers.compiling(_decoded(rules))
        self._result: CompiledRules | None = None

    def join(self) -> Steps[CompiledRules]:
        while self._result is None:
            try:
                next(self._steps)
            except StopIteration as end:
                self._result = end.value
                assert self._result  # Otherwise it has failed for another sandbox.
            yield
        return self._result


class LayerStore:
    """The store knows layers by their digests, for as long as any sandbox has them.

    It keeps the node's and the agents' for a while longer, since the next sandbox will have them.
    """

    def __init__(self) -> None:
        self._under_way = weakref.WeakValueDictionary[bytes, _Compilation]()
        self._compiled = weakref.WeakValueDictionary[bytes, CompiledRules]()
        self._recent: dict[bytes, CompiledRules] = {}

    def compiling(self, layer: EncodedLayer) -> Steps[CompiledRules]:
        digest = yield from _digest(memoryview(layer.rules))
        if not (compiled := self._compiled.get(digest)):
            compilation = self._under_way.setdefault(digest, _Compilation(layer.rules))
            compiled = self._compiled[digest] = yield from compilation.join()
        if layer.name != layers.REQUEST:
            self._recent.pop(digest, None)
            self._recent[digest] = compiled
            while layers.is_too_much([each.entries for each in self._recent.values()]):
                del self._recent[next(iter(self._recent))]
        return compiled


def _digest(data: memoryview) -> Steps[bytes]:
    digest = hashlib.sha256()
    for start in range(0, len(data), _HASHED_AT_ONCE):
        digest.update(data[start : start + _HASHED_AT_ONCE])
        yield
    return digest.digest()


def _decoded(rules: msgspec.Raw) -> Iterator[Rule]:
    """The supervisor has checked them. As plain text they decode many times faster."""
    pieces = _RULES.decode(rules)[::-1]
    while pieces:
        yield Rule(**msgspec.msgpack.decode(pieces.pop()))
