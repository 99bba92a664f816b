"""The identity that is made ahead of a launch."""

import contextlib
import os

import pytest

from nodeagent.model.plan import CA_BUNDLE
from nodeagent.supervisor.egress.identity import IdentityIssuer
from nodeagent.supervisor.egress.trust import Roots
from tests.rigs.pki import Pki


@pytest.mark.parametrize("is_withdrawn", [False, True])
def test_it_does_not_trust_a_root_that_a_reload_has_withdrawn_since(tmp_path, is_withdrawn):
    root = Pki(tmp_path, ["origin.test"]).ca
    in_force = [Roots([str(root)])]
    issuer = IdentityIssuer(lambda: in_force[-1])
    issuer.prepare_next()
    if is_withdrawn:
        in_force.append(Roots([]))
    with contextlib.closing(issuer.take()) as identity:
        bundle = os.pread(identity.trust_stores[CA_BUNDLE], 1 << 24, 0)
    assert (root.read_bytes() in bundle) is not is_withdrawn
