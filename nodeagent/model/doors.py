"""The addresses inside every sandbox's network namespace. None of them leads out of it."""

# Above the ephemeral ports, and none that a workload's own server is likely to want.
PROXY_PORT = 61080
CAPTURE_PORT = 61081
"""Where the kernel redirects all other TCP, and DNS."""

PROXY_DOOR = f"127.0.0.1:{PROXY_PORT}"
CAPTURE_DOOR = "capture"

# From the range for benchmarks, and from a unique-local prefix.
OWN_IPV4 = "198.18.0.1"
OWN_IPV6 = "fd6e:6f64:6561::1"
RESOLVER = "198.18.0.53"
"""Not a local address, so that it is redirected."""
NAMES_IPV4 = "198.19.0.0/16"
NAMES_IPV6 = "fd6e:6f64:6561:1::/112"
"""The resolver gives each allowed name the same place in these two."""
