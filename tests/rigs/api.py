"""The API, as its proto files declare it."""

import importlib
from pathlib import Path

FILES = [
    importlib.import_module(f"nodeagent.v1.{path.stem}_pb2").DESCRIPTOR
    for path in sorted(Path("proto/nodeagent/v1").glob("*.proto"))
]
METHODS = [
    method for file in FILES for each in file.services_by_name.values() for method in each.methods
]
