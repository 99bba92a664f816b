"""Fits a request to the saved files that it starts from: a snapshot's, or the sandbox's own."""

from collections.abc import Iterator

from msgspec.structs import replace

from nodeagent.model.config import Config
from nodeagent.model.errors import InvalidInputError, RefusedError
from nodeagent.model.governance import AgentPolicy
from nodeagent.model.names import ImageName
from nodeagent.model.plan import USER
from nodeagent.model.spec import Spec, User, UserName, Workload
from nodeagent.policy.bounds import secrets_of, within_amounts
from nodeagent.supervisor.planning.host import Host
from nodeagent.supervisor.volume.saved import HOME, WORKSPACE, SavedFiles

_TMPFS_HAS_USER_ATTRIBUTES = (6, 6)


def starting_from(workload: Workload, files: SavedFiles, policy: AgentPolicy | None) -> Workload:
    """Asks for the image, the user and the workspace that go with the files.

    The policy is applied afterwards, and so bounds these as if the caller had asked for them.
    """
    spec, image = workload.spec, ImageName(files.image.name) if files.image else None
    if spec.image not in (None, image):
        problem = f"the snapshot has {f'the image {image}' if image else 'none'}; remove it"
        raise InvalidInputError(problem, field="image")
    if policy and policy.spec.image not in (None, image):
        problem = f"the agent's image is {policy.spec.image}, and the saved files have another"
        raise RefusedError(problem, field="snapshot" if spec.snapshot else "image")
    has_another = spec.workspace or (workload.agent and spec.ephemeral is False)
    if has_another and files.layers.get(WORKSPACE):
        field = "workspace" if spec.workspace else "ephemeral"
        raise InvalidInputError("would hide the snapshot's workspace; remove it", field=field)
    spec = replace(
        spec,
        image=image,
        user=spec.user or (User.ROOT if files.is_root else User.AGENT),
        ephemeral=True if files.has_workspace and not has_another else spec.ephemeral,
    )
    return replace(workload, spec=spec)


def tightened(workload: Workload, policy: AgentPolicy | None, config: Config) -> Workload:
    """Takes from a waking sandbox what it would have lost, had it been live all along."""
    spec = within_amounts(workload.spec, Spec(limits=config.ceilings))
    if policy:
        secrets, asked = secrets_of(policy.spec), spec.credentials
        spec = replace(
            within_amounts(spec, policy.spec),
            credentials=asked and (*(each for each in asked if each.secret in secrets),),
            labels=spec.labels | policy.spec.labels,
        )
        if policy.spec.awake_timeout_hibernates is False:
            spec = replace(spec, awake_timeout_hibernates=False)
        if policy.spec.explicit_wake:
            spec = replace(spec, explicit_wake=True)
        if policy.spec.user_name and not (spec.user is User.ROOT or workload.session):
            spec = replace(spec, user_name=spec.user_name or UserName(USER))  # Its home stays put.
    return replace(workload, spec=spec)


def warnings(workload: Workload, host: Host, files: SavedFiles) -> Iterator[str]:
    spec = workload.spec
    if workload.session and files.layers.get(HOME):
        yield "the session's home takes the place of the snapshot's"
    is_covered = spec.user is not User.ROOT or spec.workspace or spec.ephemeral is False
    if files.is_root and files.has_workspace and is_covered and not files.layers.get(WORKSPACE):
        yield "the snapshot was taken as root, so its /workspace is a part of its image, and hidden"
    has_overlays = files.layers.get(WORKSPACE) or files.layers.get(HOME)
    if has_overlays and host.rootless and () < host.kernel < _TMPFS_HAS_USER_ATTRIBUTES:
        yield (
            "before Linux 6.6, an ordinary user's sandbox cannot make a saved directory anew once "
            "it has removed it; empty such a directory instead"
        )
