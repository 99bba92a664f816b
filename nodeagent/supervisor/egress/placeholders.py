"""Makes the placeholders that a sandbox holds in the place of secrets."""

import secrets

from nodeagent.model.plan import Plan, PlannedCredential


def issue(plan: Plan) -> dict[str, PlannedCredential]:
    """Returns the plan's credentials, by their placeholders."""
    return {each.prefix + secrets.token_hex(24): each for each in plan.credentials}
