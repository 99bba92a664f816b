"""Installs the project as its users do, into DIRECTORY/wheel and DIRECTORY/git.

It needs the package index, so it runs before the tests are cut off from the network.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]


def install(venv, requirement):
    subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    pip = [venv / "bin/python", "-m", "pip", "install", "-qq", "--use-pep517"]
    subprocess.run([*pip, "-c", CHECKOUT / "constraints.txt", requirement], check=True, cwd="/")


def main(directory):
    shutil.rmtree(directory, ignore_errors=True)
    build = [sys.executable, "-m", "build", "--no-isolation", "--wheel", "-o", directory / "dist"]
    subprocess.run([*build, CHECKOUT], check=True, stdout=subprocess.DEVNULL, cwd="/")
    install(directory / "wheel", next(directory.glob("dist/*.whl")))
    install(directory / "git", f"git+{CHECKOUT.as_uri()}")


if __name__ == "__main__":
    main(Path(os.path.abspath(sys.argv[1])))
