"""What reaches the supervisor's log."""

import subprocess
import sys

GRPC_COMPLAINS = """
from grpc._cython import cygrpc
from nodeagent.model.config import LogFormat
from nodeagent.supervisor import logs
logs.set_up(LogFormat.TEXT, quiet=False)
for error in (cygrpc.ExecuteBatchError("the caller left"), ValueError("a real fault")):
    cygrpc._LOGGER.error("%s", error, exc_info=error)
"""


def test_a_caller_that_leaves_before_its_status_is_no_error():
    log = subprocess.run([sys.executable, "-c", GRPC_COMPLAINS], capture_output=True, check=True)
    assert (b"the caller left" in log.stderr, b"nodeagent: a real" in log.stderr) == (False, True)
