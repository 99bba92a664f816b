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

READ_OR_LAUNCH: AnyOf = READ + LAUNCH
"""Whoever may run commands in a sandbox can see all of it anyway."""
READ_OR_GOVERN: AnyOf = READ + GOVERN
READ_LAUNCH_OR_GOVERN: AnyOf = READ + LAUNCH + GOVERN
ANY_PERMISSION: AnyOf = READ + LAUNCH + GOVERN + WEAKEN + HALT
