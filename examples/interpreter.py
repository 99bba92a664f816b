"""A code interpreter that keeps its state between cells, and hands back the plot that one draws.

python examples/interpreter.py
"""

import json
from pathlib import Path

from nodeagent import Client, Sandbox

# This runs in the sandbox. Each line of its input is a cell, and a NUL ends that cell's output.
KERNEL = r"""
import json, os, sys, traceback

os.dup2(1, 2)
state = {}
for line in sys.stdin:
    try:
        exec(json.loads(line), state)
    except Exception as error:
        print(*traceback.format_exception_only(error), end="")
    print(end="\0")
"""

SALES = "month,units\nJan,30\nFeb,45\nMar,80\nApr,65\n"

# A model would write these, one at a time.
LOAD = """
import csv
sales = {row["month"]: int(row["units"]) for row in csv.DictReader(open("sales.csv"))}
print(len(sales), "months")
"""
MISTAKE = 'print(sales["May"])'
PLOT = """
with open("sales.svg", "w") as svg:
    svg.write('<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 200 120">')
    for x, (month, units) in zip(range(5, 200, 50), sales.items()):
        svg.write(f'<rect x="{x}" y="{100 - units}" width="40" height="{units}" fill="teal"/>')
        svg.write(f'<text x="{x}" y="115">{month}</text>')
    svg.write("</svg>")
print("the best month is", max(sales, key=sales.get))
"""


class Interpreter:
    """An interpreter is one background process, whose variables last from cell to cell."""

    def __init__(self, sandbox: Sandbox) -> None:
        self._kernel = sandbox.spawn(["python3", "-u", "-c", KERNEL])
        self._output = self._kernel.output()

    def run(self, cell: str) -> str:
        """Returns what the cell printed."""
        self._kernel.write(json.dumps(cell) + "\n")
        printed = b""
        for piece in self._output:
            printed += piece.data
            if printed.endswith(b"\0"):
                return printed[:-1].decode(errors="replace")
        raise RuntimeError(f"the interpreter has ended: {self._kernel.wait().reason}")


def main() -> None:
    with Client() as node, node.launch(spec={"timeout": "5m"}) as sandbox:
        sandbox.files.write("sales.csv", SALES)
        interpreter = Interpreter(sandbox)
        for number, cell in enumerate([LOAD, MISTAKE, PLOT], 1):
            print(f"[{number}]", interpreter.run(cell), end="")
        Path("sales.svg").write_bytes(sandbox.files.read("sales.svg"))
    print("The plot is in sales.svg.")


if __name__ == "__main__":
    main()
