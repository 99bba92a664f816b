"""Every backend, under the name that the config's tier table gives it."""

from nodeagent.model.config import BackendName
from nodeagent.supervisor.backends.bubblewrap.backend import Bubblewrap
from nodeagent.supervisor.backends.gvisor.backend import Gvisor
from nodeagent.supervisor.backends.protocol import Backend

BACKENDS: dict[str, type[Backend]] = {
    BackendName.BUBBLEWRAP: Bubblewrap,
    BackendName.GVISOR: Gvisor,
}
