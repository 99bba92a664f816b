from pathlib import Path

import pytest

from tests.rigs.cluster import worker
from tests.rigs.cluster.api_server import ApiServer
from tests.rigs.cluster.daemons import Daemons

DAEMONSET = Path("daemonset").absolute()


@pytest.fixture(scope="module")
def daemons(root):
    with Daemons(root.directory()) as made:
        yield made


@pytest.fixture(scope="package")
def api(root):
    """Modules share it, since it takes seconds to start, and in the guest minutes."""
    with Daemons(root.directory()) as daemons:
        yield ApiServer(daemons)


@pytest.fixture(scope="package")
def cluster(request):
    worker.need_guest()
    api = request.getfixturevalue("api")
    worker.start_worker(api)
    return api
