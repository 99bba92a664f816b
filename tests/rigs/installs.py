"""Installs the project as its users do, into virtual environments beneath DIRECTORY.

`wheel` and `git` have the whole of it. `client-oldest` and `client-latest` have the client alone,
the latter with the extra `gateway`. It needs the package index, so it runs before the tests are cut
off from the network.
"""

import functools
import os
import shutil
import subprocess
import sys
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
CLIENT = CHECKOUT / "packaging/client"


def install(venv, requirement):
    subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    pip = [venv / "bin/python", "-m", "pip", "install", "-qq", "--use-pep517"]
    subprocess.run([*pip, "-c", CHECKOUT / "constraints.txt", requirement], check=True, cwd="/")


def client_floors():
    """Returns the oldest grpcio and protobuf that the client allows, by name."""
    project = tomllib.loads((CLIENT / "pyproject.toml").read_text())["project"]
    floors = dict(each.split(">=") for each in project["dependencies"])
    return {name: floors[name] for name in ("grpcio", "protobuf")}


def install_clients(directory):
    """Installs with no program on PATH but git, so nothing can be compiled."""
    (path := directory / "no-compiler").mkdir(parents=True)
    (path / "git").symlink_to(shutil.which("git"))
    env = {name: value for name, value in os.environ.items() if name not in ("CC", "CXX")}
    run = functools.partial(subprocess.run, env=env | {"PATH": str(path)}, cwd="/", check=True)
    # With no other flag, this builds an sdist and then a wheel from that sdist.
    build = [sys.executable, "-m", "build", "--no-isolation", "-o", directory / "client-dist"]
    run([*build, CLIENT], stdout=subprocess.DEVNULL)
    (wheel,) = directory.glob("client-dist/*-py3-none-any.whl")
    # pip takes a URL after a name only if it has a host.
    url = CHECKOUT.as_uri().replace("file://", "file://localhost")
    from_git = f"git+{url}#subdirectory=packaging/client"
    for name, steps in {
        # In two steps, to show that installing the client upgrades nothing that is already there.
        "client-oldest": [map("==".join, client_floors().items()), [wheel]],
        "client-latest": [
            [f"nodeagent-client[gateway] @ {from_git}", "-c", CHECKOUT / "constraints.txt"]
        ],
    }.items():
        run([sys.executable, "-m", "venv", "--without-pip", directory / name])
        pip = [sys.executable, "-m", "pip", "--python", directory / name / "bin/python"]
        for requirements in steps:
            run([*pip, "install", "-qq", "--no-compile", *requirements])


def install_whole(directory):
    build = [sys.executable, "-m", "build", "--no-isolation", "--wheel", "-o", directory / "dist"]
    subprocess.run([*build, CHECKOUT], check=True, stdout=subprocess.DEVNULL, cwd="/")
    install(directory / "wheel", next(directory.glob("dist/*.whl")))
    install(directory / "git", f"git+{CHECKOUT.as_uri()}")


def main(directory):
    shutil.rmtree(directory, ignore_errors=True)
    with ThreadPoolExecutor() as pool:
        for each in [pool.submit(work, directory) for work in (install_whole, install_clients)]:
            each.result()


if __name__ == "__main__":
    main(Path(os.path.abspath(sys.argv[1])))
