"""Sums up how a change to an image or a snapshot went on each of several volumes."""

from collections.abc import Mapping

from nodeagent.model.errors import IncompleteError, NodeagentError, NotFoundError, UnavailableError
from nodeagent.model.images import ImageInfo


def require_imported(
    outcomes: Mapping[str, ImageInfo | NodeagentError], done: str = "imported"
) -> ImageInfo:
    image = next((each for each in outcomes.values() if isinstance(each, ImageInfo)), None)
    errors = [each for each in outcomes.values() if isinstance(each, NodeagentError)]
    if errors or not image:
        raise _summary(outcomes, errors, done, image)
    return image


def require_removed(outcomes: Mapping[str, NodeagentError | None]) -> None:
    """A volume that never had it is no failure, unless none had it."""
    errors = [each for each in outcomes.values() if each]
    failures = [each for each in errors if not isinstance(each, NotFoundError)]
    if failures or len(errors) == len(outcomes):
        raise _summary(outcomes, failures or errors, "removed", None)


def _summary(
    outcomes: Mapping[str, object], failures: list[NodeagentError], done: str, partial: object
) -> NodeagentError:
    """Returns an error of the first refusal's kind, which says how it went at each address."""
    if len(outcomes) == 1:
        return failures[0]
    errors = {node: each for node, each in outcomes.items() if isinstance(each, NodeagentError)}
    if refusal := next((each for each in failures if not isinstance(each, UnavailableError)), None):
        told = "; ".join(f"{node}: {errors.get(node, done)}" for node in outcomes)
        return type(refusal)(told, metadata=refusal.metadata)
    silent = {node: each.message for node, each in errors.items() if each in failures}
    return IncompleteError(silent, partial)
