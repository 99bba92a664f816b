"""Makes the placeholders that a sandbox holds in the place of secrets."""

import hashlib
import json
import secrets

from nodeagent.model.plan import Plan, PlannedCredential

_BYTES = 24


def issue(plan: Plan, sandbox_id: str) -> dict[str, PlannedCredential]:
    """Returns the plan's credentials, by their placeholders.

    Programs save their key in files, which outlive the launch of a session or of a sandbox that
    hibernates. So those get the same placeholders each time, on any node. That gives nothing away,
    since the proxy knows a sandbox by its sockets, and replaces only that sandbox's placeholders.
    """
    if plan.session:
        seed = ["session", plan.agent, plan.session]
    else:
        seed = ["sandbox", sandbox_id if plan.hibernate else secrets.token_hex(_BYTES)]

    def placeholder(credential: PlannedCredential) -> str:
        digest = hashlib.sha256(json.dumps([*seed, credential.env, credential.secret]).encode())
        return credential.prefix + digest.digest()[:_BYTES].hex()

    return {placeholder(each): each for each in plan.credentials}
