from tests.tiers.conftest import (  # noqa: F401
    either,
    https,
    nodes_by_backend,
    pki,
    secret_file,
    site_config,
)
