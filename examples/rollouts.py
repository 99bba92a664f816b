"""Fifty attempts at one task. Each starts from the same snapshot, and ends in a score and a diff.

python examples/rollouts.py
"""

import secrets
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from nodeagent import Client

TASK = {
    "convert.py": "def fahrenheit(celsius):\n    return celsius * 9 / 5 + 0\n",
    "test.py": "from convert import fahrenheit\n\nassert fahrenheit(100) == 212\n",
}


class Rollout(NamedTuple):
    has_passed: bool
    patch: str


def prepare(node: Client, snapshot: str) -> None:
    """Sets the task up once. A real one would clone a repository and install its packages."""
    with node.launch() as sandbox:
        for path, content in TASK.items():
            sandbox.files.write(path, content)
        sandbox.snapshot(snapshot, keep="1h")  # It goes by itself if this program is killed.


def roll_out(node: Client, snapshot: str, guess: int) -> Rollout:
    with node.launch(spec={"snapshot": snapshot, "timeout": "5m"}, wait_for_room="5m") as fork:
        fork.shell(f"sed -i 's/+ 0/+ {guess}/' convert.py")  # A model would work here.
        patch = fork.patch(".").decode()
        return Rollout(fork.exec(["python3", "test.py"]).exit_code == 0, patch)


def main() -> None:
    snapshot = f"task-{secrets.token_hex(4)}"
    with Client() as node, ThreadPoolExecutor(4) as pool:
        prepare(node, snapshot)
        rollouts = list(pool.map(lambda guess: roll_out(node, snapshot, guess), range(1, 51)))
        node.delete_snapshot(snapshot)
    patches = {each.patch for each in rollouts}
    passed = [each.patch for each in rollouts if each.has_passed]
    print(f"{len(rollouts)} rollouts made {len(patches)} different patches; {len(passed)} passed:")
    print(*passed, end="")


if __name__ == "__main__":
    main()
