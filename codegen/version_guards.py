"""Lets the code that protoc generates load on protobuf 5 and on an older grpcio.

protoc and its gRPC plugin add guards that refuse any runtime older than themselves. Without the
guards, the code makes the same calls as the code that protoc 5.26 generates, which had none.
`./dev test install` runs it on the oldest versions that packaging/client allows.
"""

import re
from pathlib import Path

_GUARDS = {
    "*_pb2.py": (
        r"^from google\.protobuf import runtime_version .*?\n",
        r"^_runtime_version\.ValidateProtobufRuntimeVersion\(\n.*?^\)\n",
    ),
    "*_pb2_grpc.py": (r"^import warnings\n", r"^GRPC_GENERATED_VERSION = .*?^    \)\n"),
    "*_pb2_grpc.pyi": (r"^GRPC_GENERATED_VERSION: str\nGRPC_VERSION: str\n",),
}


def remove(output: Path) -> None:
    for files, guards in _GUARDS.items():
        for path in (output / "nodeagent/v1").glob(files):
            text = path.read_text()
            for guard in guards:
                text, found = re.subn(guard, "", text, flags=re.MULTILINE | re.DOTALL)
                if found != 1:
                    raise SystemExit(f"{path} has {found} matches of {guard}; protoc has changed")
            path.write_text(text)
