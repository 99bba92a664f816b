"""A small harness: it runs each prompt as a shell command, and counts its turns in its home.

nodeagent turn -f examples/harness.yaml --agent demo --session one --harness shell 'uname -s'
"""

import json
import os
import subprocess
import sys
from pathlib import Path

STATE = Path.home() / ".shell-harness.json"


def emit(**item):
    print(json.dumps(item), flush=True)  # Flushed, so that it is recorded at once.


def main():
    turn = json.loads(sys.stdin.readline())
    command = turn["input"][-1]["content"][0]["text"]
    handed_over = sum(item.get("role") == "user" for item in turn["history"])

    resuming = "NODEAGENT_RESUMING" in os.environ
    if resuming and not STATE.exists():
        sys.exit(f"{STATE} is gone")
    commands = [*(json.loads(STATE.read_text()) if resuming else []), command]
    STATE.write_text(json.dumps(commands))

    call_id = f"call_{len(commands)}"
    emit(type="function_call", call_id=call_id, name="shell", arguments={"command": command})
    ran = subprocess.run(command, shell=True, capture_output=True, text=True, check=False)
    emit(type="function_call_output", call_id=call_id, output=ran.stdout + ran.stderr)

    print(f"That was my command number {len(commands)}, and it exited with {ran.returncode}.")
    if handed_over:
        print(f"I was also handed {handed_over} earlier turns.")


if __name__ == "__main__":
    main()
