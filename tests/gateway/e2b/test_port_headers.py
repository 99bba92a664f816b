"""Which headers pass between a client and a sandbox's port."""

import pytest

from nodeagent.gateway.e2b.ports.headers import for_the_client, for_the_sandbox

ORDINARY = (b"x-ordinary", b"1")
OF_ONE_HOP = """connection expect http2-settings keep-alive te trailer transfer-encoding upgrade
    proxy-authenticate proxy-authorization proxy-connection sec-websocket-accept
    sec-websocket-extensions sec-websocket-key sec-websocket-protocol sec-websocket-version"""
FOR_THE_GATEWAY = "e2b-traffic-access-token e2b-sandbox-id e2b-sandbox-port"
BEYOND_THE_RESPONSE = """alt-svc clear-site-data date nel report-to strict-transport-security
    x-accel-expires x-accel-redirect x-sendfile"""
ONLY_ON_ITS_OWN_HOST = """set-cookie service-worker-allowed surrogate-control cache-control
    cdn-cache-control content-security-policy x-content-type-options"""


def given(names):
    return [ORDINARY, *((name.title().encode(), b"theirs") for name in names.split())]


def test_headers_that_connection_names_are_dropped_in_any_case():
    named = [(b"Connection", b"X-A , close"), (b"x-a", b"1"), (b"X-B", b"2")]
    assert for_the_sandbox(named, bool, has_own_host=True) == [(b"x-b", b"2")]
    assert for_the_client(named, has_own_host=True)[:-1] == [(b"x-b", b"2")]


@pytest.mark.parametrize("has_own_host", [True, False])
def test_what_never_passes(has_own_host):
    request = given(f"{OF_ONE_HOP} {FOR_THE_GATEWAY}")
    assert for_the_sandbox(request, bool, has_own_host=has_own_host) == [ORDINARY]
    response = given(f"{OF_ONE_HOP} {BEYOND_THE_RESPONSE}")
    added = for_the_client([], has_own_host=has_own_host)
    assert for_the_client(response, has_own_host=has_own_host) == [ORDINARY, *added]


def test_on_the_shared_host_a_response_is_neither_run_nor_stored():
    response = given(ONLY_ON_ITS_OWN_HOST)
    assert for_the_client(response, has_own_host=False) == [
        ORDINARY,
        (b"content-security-policy", b"sandbox; default-src 'none'"),
        (b"x-content-type-options", b"nosniff"),
        (b"cache-control", b"no-store"),
    ]
    lowered = [(name.lower(), value) for name, value in response]
    assert for_the_client(response, has_own_host=True)[:-1] == lowered
