"""Runs atheris on one target: NAME DIRECTORY [libFuzzer's flags]. With no name, lists them."""

import sys
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["nodeagent"]):
    from tests.fuzz.targets import TARGETS

if len(sys.argv) == 1:
    print(*TARGETS)
    sys.exit()
name, directory, *flags = sys.argv[1:]
function, samples = TARGETS[name]
(corpus := Path(directory, name)).mkdir(parents=True, exist_ok=True)
for number, sample in enumerate(samples):
    (corpus / f"sample-{number}").write_bytes(sample)
atheris.Setup([name, str(corpus), f"-artifact_prefix={corpus}-", *flags], function)
atheris.Fuzz()
