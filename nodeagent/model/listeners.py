"""The addresses inside every sandbox's network namespace. None of them leads out of it."""

# Above the ephemeral ports, and none that a workload's own server is likely to want.
PROXY_PORT = 61080
"""Clients of the HTTP proxy connect here, and the kernel redirects all other TCP and DNS here."""

LOOPBACK_PROXY = f"127.0.0.1:{PROXY_PORT}"
CAPTURE = "capture"

# From the range for benchmarks, and from a unique-local prefix.
OWN_IPV4 = "198.18.0.1"
OWN_IPV6 = "fd6e:6f64:6561::1"
GATEWAY_PROXY = f"{OWN_IPV4}:{PROXY_PORT}"
"""In place of LOOPBACK_PROXY, since with its own network stack gVisor has its own loopback."""
INNER_IPV4 = "198.18.0.2"
INNER_IPV6 = "fd6e:6f64:6561::2"
"""That stack's end of a veth, whose other end then has the two above."""
RESOLVER = "198.18.0.53"
"""Not a local address, so that it is redirected."""
NAMES_IPV4 = "198.19.0.0/16"
NAMES_IPV6 = "fd6e:6f64:6561:1::/112"
"""The resolver gives each allowed name the same place in these two."""
