"""The sets of permissions that an RPC can need. A caller must hold any one of a set.

A refusal names the first of its set.
"""

from nodeagent.model.config import Permission

AnyOf = tuple[Permission, ...]

READ: AnyOf = (Permission.READ,)
LAUNCH: AnyOf = (Permission.LAUNCH,)
GOVERN: AnyOf = (Permission.GOVERN,)
WEAKEN: AnyOf = (Permission.WEAKEN,)
HALT: AnyOf = (Permission.HALT,)
OBSERVE: AnyOf = (Permission.OBSERVE,)

READ_OR_LAUNCH: AnyOf = READ + LAUNCH
"""Whoever may run commands in a sandbox can see all of it anyway."""
OBSERVE_READ_OR_LAUNCH: AnyOf = READ_OR_LAUNCH + OBSERVE
"""This is for states, usage and verdicts. An observer sees no command, prompt or output."""
GOVERN_OR_HALT: AnyOf = GOVERN + HALT
LAUNCH_OR_GOVERN: AnyOf = LAUNCH + GOVERN
READ_OR_GOVERN: AnyOf = READ + GOVERN
READ_LAUNCH_OR_GOVERN: AnyOf = READ + LAUNCH + GOVERN
ANY_PERMISSION: AnyOf = READ + LAUNCH + GOVERN + WEAKEN + HALT + OBSERVE
