"""The labels that carry all that the gateway knows of a sandbox, its caller's metadata included."""

import contextlib
from collections.abc import Mapping

from nodeagent.gateway.errors import HttpError
from nodeagent.model.errors import child_field
from nodeagent.model.labels import LabelKey, Labels, LabelValue

RESERVED = "gateway/"
TEMPLATE = f"{RESERVED}template"
OF_DIALECT = {f"{RESERVED}dialect": "e2b"}

# Under a prefix, metadata cannot pass for a label that an operator or another tool goes by.
_METADATA = "metadata/"
_ENCODED_METADATA = "metadata-hex/"


def of_agent(agent: str) -> dict[str, str]:
    """Returns the labels by which a node finds one key's sandboxes."""
    return OF_DIALECT | {f"{RESERVED}agent": agent}


def for_sandbox(agent: str, template: str) -> Labels:
    own = of_agent(agent) | {TEMPLATE: template}
    return {LabelKey(key): LabelValue(value) for key, value in own.items()}


def for_metadata(metadata: Mapping[str, str]) -> Labels:
    labels = {}
    for name, value in metadata.items():
        try:
            labels[_key_for(name)] = LabelValue.parse(value)
        except ValueError as error:
            raise HttpError(400, str(error), param=child_field("metadata", name)) from None
    return labels


def metadata_in(labels: Mapping[str, str] | Labels) -> dict[str, str]:
    metadata = {}
    for key, value in labels.items():
        if key.startswith(_METADATA):
            metadata[key.removeprefix(_METADATA)] = value
        elif key.startswith(_ENCODED_METADATA):
            with contextlib.suppress(ValueError):
                metadata[bytes.fromhex(key.removeprefix(_ENCODED_METADATA)).decode()] = value
    return metadata


def _key_for(name: str) -> LabelKey:
    if name.startswith(RESERVED):
        raise ValueError(f"names that start with {RESERVED} are the gateway's own")
    for key in (_METADATA + name, _ENCODED_METADATA + name.encode().hex()):
        with contextlib.suppress(ValueError):
            return LabelKey.parse(key)
    raise ValueError(
        "the name is too long; use up to 119 letters, digits, '.', '_', '/' and '-', or up to 57 "
        "bytes of any text"
    )
