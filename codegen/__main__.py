"""Writes the generated files beneath a directory in which protoc has already written its own."""

import sys
from pathlib import Path

from codegen import blocking_client, chart_schema, client_reference, version_guards

CHECKOUT = Path(__file__).resolve().parents[1]

output = Path(sys.argv[1]).resolve()
version_guards.remove(output)
blocking_client.write(CHECKOUT, output)
client_reference.write(CHECKOUT, output)
chart_schema.write(output)
