"""The default paths of a node's socket, state and cache, and of a user's own files."""

import os
import stat

from nodeagent.model.config import ApiAddress
from nodeagent.model.errors import HostError


def runtime_dir() -> str:
    """Returns the directory for sockets and locks, which is this user's alone."""
    if os.geteuid() == 0:
        return "/run/nodeagent"
    session = os.environ.get("XDG_RUNTIME_DIR", "")
    if session.startswith("/") and os.access(session, os.W_OK):
        return os.path.join(session, "nodeagent")
    return f"/tmp/nodeagent-{os.geteuid()}"


def claim_runtime_dir() -> str:
    """Creates the runtime directory if need be, and refuses one that others can write to."""
    path = runtime_dir()
    try:
        os.makedirs(path, mode=0o700, exist_ok=True)
        found = os.lstat(path)
    except OSError as error:
        raise HostError(f"cannot create {path}: {error.strerror}") from None
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid() or found.st_mode & 0o022:
        raise HostError(f"{path} is not a directory that you alone can write to; remove it")
    return path


def default_address() -> ApiAddress:
    """Returns the default socket, having checked that no other user could have put it there."""
    if os.path.lexists(runtime_dir()):
        claim_runtime_dir()
    return ApiAddress(f"unix:{runtime_dir()}/api.sock")


def default_state_dir(*, private: bool) -> str:
    if os.geteuid() == 0 and not private:
        return "/var/lib/nodeagent"
    return _in_base_directory("XDG_STATE_HOME", "~/.local/state")


def default_cache_dir(*, private: bool) -> str:
    if os.geteuid() == 0 and not private:
        return "/var/cache/nodeagent"
    return _in_base_directory("XDG_CACHE_HOME", "~/.cache")


def settings_dir() -> str:
    return _in_base_directory("XDG_CONFIG_HOME", "~/.config")


def data_dir() -> str:
    return _in_base_directory("XDG_DATA_HOME", "~/.local/share")


def _in_base_directory(variable: str, default: str) -> str:
    home = os.environ.get(variable, "")
    if not home.startswith("/"):
        home = os.path.abspath(os.path.expanduser(default))
    return os.path.join(home, "nodeagent")
