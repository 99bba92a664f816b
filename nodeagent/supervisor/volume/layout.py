"""Where things lie on the volume, and which format it has."""

import contextlib
import hashlib
import re
import secrets
from pathlib import Path
from urllib.parse import quote

import msgspec

from nodeagent.model.errors import VolumeError
from nodeagent.model.names import ImageName, Name
from nodeagent.supervisor.volume import writes

FORMAT = 1
_PLAIN_IMAGE_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._:/-]{0,127}")


class Layout(msgspec.Struct, frozen=True):
    """The layout gives the path of everything on one volume."""

    root: Path

    @property
    def locks(self) -> Path:
        return self.root / "locks"

    @property
    def audit(self) -> Path:
        return self.root / "audit"

    @property
    def configs(self) -> Path:
        return self.root / "configs"

    @property
    def halt(self) -> Path:
        return self.root / "halt"

    def cordon(self, node: str) -> Path:
        return self.root / "cordons" / _file_name(node)

    @property
    def results(self) -> Path:
        return self.root / "results"

    def results_of(self, node: str) -> Path:
        return self.results / _file_name(node)

    def requests(self, team: str) -> Path:
        return self.root / "requests" / (Name.parse(team) if team else "_")

    @property
    def images(self) -> Path:
        return self.root / "images"

    def images_of(self, team: str) -> Path:
        """A team's images lie apart, where a node of the first release does not find them."""
        return self.root / "teams" / Name.parse(team) / "images" if team else self.images

    def image(self, name: str, team: str = "") -> Path:
        return self.images_of(team) / _image_directory(ImageName.parse(name))

    def snapshots_of(self, agent: str = "", team: str = "") -> Path:
        """They are the team's if there is one, or else the agent's, or else the node's."""
        if team:
            return self.root / "teams" / Name.parse(team) / "snapshots"
        return (self.agent(agent) if agent else self.root) / "snapshots"

    @property
    def hibernated(self) -> Path:
        return self.root / "hibernated"

    @property
    def usage(self) -> Path:
        return self.root / "usage"

    @property
    def last_purge(self) -> Path:
        return self.root / "last-purge"

    @property
    def layers(self) -> Path:
        return self.root / "layers"

    @property
    def sweeps(self) -> Path:
        return self.root / "sweeps"

    @property
    def trash(self) -> Path:
        return self.root / "trash"

    @property
    def uids(self) -> Path:
        return self.root / "uids"

    def agent(self, agent: str) -> Path:
        return self.root / "agents" / Name.parse(agent)

    def policy(self, agent: str) -> Path:
        return self.agent(agent) / "policy"

    def workspace(self, agent: str) -> Path:
        return self.agent(agent) / "workspace"

    def session(self, agent: str, session: str) -> Path:
        return self.agent(agent) / "sessions" / Name.parse(session)

    def home(self, agent: str, session: str) -> Path:
        return self.session(agent, session) / "home"

    def lease(self, agent: str, session: str) -> Path:
        return self.session(agent, session) / "lease"

    def last_call(self, agent: str, session: str) -> Path:
        """A file call in the session's home touches this, since it takes no lease."""
        return self.session(agent, session) / "last-call"

    def turns(self, agent: str, session: str) -> Path:
        return self.session(agent, session) / "turns"

    def agents(self) -> list[str]:
        return [*filter(Name.is_valid, writes.names_in(self.root / "agents"))]

    def teams(self) -> list[str]:
        """Returns the teams that have, or once had, images or snapshots of their own."""
        return [*filter(Name.is_valid, writes.names_in(self.root / "teams"))]

    def sessions(self, agent: str) -> list[str]:
        return [*filter(Name.is_valid, writes.names_in(self.agent(agent) / "sessions"))]

    def claim(self) -> None:
        """Marks a new volume with the format, and refuses one that this version cannot read."""
        if not (self.root / "format").exists():
            with contextlib.suppress(FileExistsError):
                writes.create(self.root / "format", b"%d\n" % FORMAT)
        self.check_format()

    def check_format(self) -> None:
        found = (self.root / "format").read_bytes().strip()
        if not found.isdigit():
            raise VolumeError(f"{self.root}/format holds no number; is this nodeagent's volume?")
        if int(found) > FORMAT:
            raise VolumeError(
                f"the volume at {self.root} has format {int(found)}, and this version of "
                f"nodeagent reads up to format {FORMAT}; upgrade nodeagent"
            )

    def move_to_trash(self, path: Path) -> Path:
        """Takes it out of use in one step. Returns where it now lies, to be erased."""
        writes.make_directories(self.trash)
        trashed = path.rename(self.trash / secrets.token_hex(8))
        writes.sync_directory(path.parent)
        return trashed


def _file_name(node: str) -> str:
    return re.sub(r"^\.", "%2E", quote(node, safe=""))


def _image_directory(name: str) -> str:
    """A name that the first release allowed keeps its path. Any other is told apart by its hash."""
    if _PLAIN_IMAGE_NAME.fullmatch(name):
        return name.replace("/", "+")
    readable = re.sub(r"^\.|[^A-Za-z0-9._:@-]", "+", name)[:128]
    return f"{readable}={hashlib.sha256(name.encode()).hexdigest()}"
