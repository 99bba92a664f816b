"""An agent's policy fills in a request's harnesses, and bounds them name by name."""

from collections.abc import Iterator

from msgspec.structs import asdict, replace

from nodeagent.model.errors import quoted
from nodeagent.model.names import Name
from nodeagent.model.spec import Approvals, Harness, Spec


def merged(request: Spec, policy: Spec) -> dict[Name, Harness]:
    """Returns the harnesses of both. A request adds to the policy's instructions."""
    harnesses = policy.harnesses | request.harnesses
    for name in policy.harnesses.keys() & request.harnesses.keys():
        given, asked = policy.harnesses[name], request.harnesses[name]
        own = {key: value for key, value in asdict(asked).items() if value not in (None, {})}
        if given.instructions and not (asked.instructions or "").startswith(given.instructions):
            own["instructions"] = "\n\n".join(
                filter(None, (given.instructions, asked.instructions))
            )
        harnesses[name] = replace(given, **own)
    return harnesses


def filled_in(spec: Spec) -> dict[str, Harness]:
    """Returns the harnesses as a plan shows them."""
    return {
        str(name): replace(
            each, kind=each.kind_as(name), approvals=each.approvals or Approvals.ALLOW
        )
        for name, each in spec.harnesses.items()
    }


def secrets_of(spec: Spec) -> Iterator[tuple[str, str]]:
    """Yields the field and the name of each secret that its harnesses use."""
    for name, harness in spec.harnesses.items():
        if harness.secret:
            yield f"harnesses.{name}.secret", harness.secret
        for key, server in harness.mcp_servers.items():
            if server.secret:
                yield f"harnesses.{name}.mcp_servers.{key}.secret", server.secret


def excesses(request: Spec, policy: Spec) -> Iterator[tuple[str, str]]:
    """Yields each field in which a harness asks for more than the policy's, with the problem."""
    for name, asked in request.harnesses.items():
        field, given = f"harnesses.{name}", policy.harnesses.get(name) or _strictest(policy)
        approvals = asked.approvals or (None if name in policy.harnesses else Approvals.ALLOW)
        if approvals and given.approvals and approvals.looser_than(given.approvals):
            yield f"{field}.approvals", f"{approvals} is looser than the agent's {given.approvals}"
        if (most := given.approval_timeout) and (asked.approval_timeout or 0) > most:
            yield (
                f"{field}.approval_timeout",
                f"{asked.approval_timeout} is over the agent's {most}",
            )
        if given.project_instructions is False and asked.project_instructions:
            yield f"{field}.project_instructions", "the agent's policy forbids it"
        for key, server in asked.mcp_servers.items():
            if given.mcp_servers and given.mcp_servers.get(key) != server:
                yield f"{field}.mcp_servers", f"the agent's policy does not list {quoted(key)} so"


def lifted(before: Spec, after: Spec) -> Iterator[str]:
    """Yields each field by which one policy bounded a harness, and the next no longer does."""
    for name, was in before.harnesses.items():
        now = after.harnesses.get(name, Harness())
        is_lifted = {
            "approvals": was.approvals not in (None, Approvals.ALLOW) and not now.approvals,
            "approval_timeout": was.approval_timeout and not now.approval_timeout,
            "instructions": not (now.instructions or "").startswith(was.instructions or ""),
            "project_instructions": was.project_instructions is False
            and now.project_instructions is None,
            "mcp_servers": was.mcp_servers and not now.mcp_servers,
        }
        yield from (f"harnesses.{name}.{key}" for key, each in is_lifted.items() if each)


def _strictest(policy: Spec) -> Harness:
    """Bounds a harness that the policy does not name, or a new name would escape its approvals."""
    listed = {each.approvals or Approvals.ALLOW for each in policy.harnesses.values()}
    forbids = any(each.project_instructions is False for each in policy.harnesses.values())
    return Harness(
        approvals=max(listed, key=[*Approvals].index, default=None),
        project_instructions=False if forbids else None,
    )
