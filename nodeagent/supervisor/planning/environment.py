"""Plans what programs find around them: their user, variables and generated files."""

from nodeagent.ipc.launcher import SYSTEM_PATH
from nodeagent.model.images import ImageInfo
from nodeagent.model.listeners import RESOLVER
from nodeagent.model.plan import HOSTNAME, UID, USER, WORKSPACE, home_of
from nodeagent.model.spec import User, Workload

_NPM_CONFIG = "/etc/npmrc"

_NETWORK_FILES = {
    "/etc/hostname": f"{HOSTNAME}\n",
    "/etc/hosts": f"127.0.0.1 localhost {HOSTNAME}\n::1 localhost\n",
    # A query waits while its proxy starts, which on a busy node can outlast the default 2 attempts.
    "/etc/resolv.conf": f"nameserver {RESOLVER}\noptions attempts:5\n",
}
_WITHOUT_AN_IMAGE = {
    # D-Bus and browsers need one, and the node's own would identify it.
    "/etc/machine-id": b"nodeagentsandbox".hex() + "\n",
    _NPM_CONFIG: "prefix=${HOME}/.local\n",
}
_FOR_ROOT = {
    # apt checks that it has really become another user, and there is none.
    "/etc/apt/apt.conf.d/00nodeagent": 'APT::Sandbox::User "root";\n',
}


def generated_files(workload: Workload) -> dict[str, str]:
    if workload.spec.user is User.ROOT:
        return _NETWORK_FILES
    users = _user_files(workload.spec.user_name or USER)
    return _NETWORK_FILES | users | ({} if workload.spec.image else _WITHOUT_AN_IMAGE)


def _user_files(user: str) -> dict[str, str]:
    return {
        "/etc/passwd": (
            "root:x:0:0:root:/root:/usr/sbin/nologin\n"
            f"{user}:x:{UID}:{UID}:{user}:{home_of(user)}:/bin/bash\n"
            "nobody:x:65534:65534:nobody:/nonexistent:/usr/sbin/nologin\n"
        ),
        "/etc/group": f"root:x:0:\n{user}:x:{UID}:\nnogroup:x:65534:\n",
        "/etc/nsswitch.conf": "passwd: files\ngroup: files\nhosts: files dns\n",
    }


def optional_files(workload: Workload) -> dict[str, str]:
    return _FOR_ROOT if workload.spec.user is User.ROOT else {}


def base_variables(workload: Workload, image: ImageInfo | None) -> dict[str, str]:
    """Returns nodeagent's own variables and the image's. Those of the spec override them."""
    given = dict(image.env) if image else {}
    if workload.spec.user is User.ROOT:
        user, home = "root", given.get("HOME") or (image and image.root_home) or "/root"
    else:
        user, home = str(workload.spec.user_name or USER), home_of(workload.spec.user_name)
        given.pop("USER", None)
    env = {
        "LANG": "C.UTF-8",
        "LOGNAME": user,
        "PATH": f"{SYSTEM_PATH}:{home}/.local/bin",
        "SHELL": "/bin/bash",
        "USER": user,
        # fakeroot expects EPERM from chown, and a uid that the namespace lacks gives EINVAL.
        "FAKEROOTDONTTRYCHOWN": "1",
    }
    if not workload.spec.image:
        # The node's /usr is read-only. NPM_CONFIG_PREFIX would do as well, but nvm refuses it.
        env |= {"NPM_CONFIG_GLOBALCONFIG": _NPM_CONFIG, "GEM_HOME": f"{home}/.local"}
    env |= given | {"HOME": home}
    return env | {"PATH": ":".join([*workload.first_in_path, env["PATH"]])}


def exec_cwd(workload: Workload, image: ImageInfo | None, workspace: str) -> str:
    """Root starts where Docker would, unless the image names no place and a workspace is kept."""
    spec = workload.spec
    if spec.cwd or spec.same_path or spec.user is not User.ROOT:
        return str(spec.cwd or workspace)
    return (image and image.cwd) or (WORKSPACE if spec.workspace or workload.agent else "/")
