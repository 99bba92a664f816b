"""This package is `nodeagent code`: an interactive coding agent on the current directory.

command.py      the flags
run.py          one run, from its start to its end
setup.py        what each of the parts below adds to the sandbox
settings.py     what is remembered for a project, outside it
harnesses/      how each harness is found, given its key, seeded and resumed
network.py      reaches the user's endpoint and mirrors as their own programs do
mirrors.py      the hosts that pip, npm and git are set to use
toolchains.py   the parts of the user's home that hold toolchains
repository.py   which of the project's files are hidden and protected
runnable.py     what the host would run unasked, and is new afterwards
secret_files.py knows the files that hold secrets, and makes clean copies of some
cleaning.py     takes the credentials out of settings
git.py          asks the host's git, and brings the user's identity
reports.py      what is said before the agent starts, and asked after it has ended
"""

from nodeagent.cli.code.command import code

__all__ = ["code"]
