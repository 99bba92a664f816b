"""Makes the parts that save files and look after agents' data, for startup.py."""

import msgspec

from nodeagent.supervisor.agent_data.expiry import Expiry
from nodeagent.supervisor.agent_data.export import Exporter
from nodeagent.supervisor.agent_data.files import KeptFiles
from nodeagent.supervisor.agent_data.listing import AgentListing
from nodeagent.supervisor.agent_data.purge import Purger
from nodeagent.supervisor.agent_data.workspaces import Workspaces
from nodeagent.supervisor.api.agent_service import AgentService
from nodeagent.supervisor.api.change_service import ChangeService
from nodeagent.supervisor.api.file_service import FileService
from nodeagent.supervisor.api.process_service import ProcessService
from nodeagent.supervisor.api.rpc import Service
from nodeagent.supervisor.api.snapshot_service import SnapshotService
from nodeagent.supervisor.api.usage_service import UsageService
from nodeagent.supervisor.audit.trail import Trail
from nodeagent.supervisor.governance.agents import AgentPolicies
from nodeagent.supervisor.governance.polling import Poll
from nodeagent.supervisor.images.cache import LayerCache
from nodeagent.supervisor.node.launch_planner import LaunchPlanner
from nodeagent.supervisor.node.launches import Launches
from nodeagent.supervisor.node.registry import SandboxRegistry
from nodeagent.supervisor.node.usage import UsageRecorder
from nodeagent.supervisor.processes.launcher_link import LauncherLink
from nodeagent.supervisor.review.store import HeldChangeStore
from nodeagent.supervisor.sessions.sessions import Sessions
from nodeagent.supervisor.settings import LiveSettings
from nodeagent.supervisor.snapshots.budget import SpaceBudget
from nodeagent.supervisor.snapshots.diffs import Diffs
from nodeagent.supervisor.snapshots.hibernation import Hibernation
from nodeagent.supervisor.snapshots.packer_link import Packers
from nodeagent.supervisor.snapshots.saving import Saver
from nodeagent.supervisor.snapshots.snapshots import Snapshots
from nodeagent.supervisor.storage.storage import Storage
from nodeagent.supervisor.storage.walks import Walks

_EXPIRY_SECONDS, _PURGE_SECONDS = 1, 5


class DataParts(msgspec.Struct, frozen=True):
    """These are what the rest of the node needs of those parts."""

    hibernation: Hibernation
    services: list[Service]
    polls: list[tuple[Poll, float]]


async def make_data_parts(
    settings: LiveSettings,
    *,
    launcher: LauncherLink,
    storage: Storage,
    walks: Walks,
    budget: SpaceBudget,
    layers: LayerCache,
    held_changes: HeldChangeStore,
    trail: Trail,
    planner: LaunchPlanner,
    launches: Launches,
    sandboxes: SandboxRegistry,
    sessions: Sessions,
    usage: UsageRecorder,
    policies: AgentPolicies,
) -> DataParts:
    packers = Packers(storage)
    saver = Saver(storage, packers, layers)
    snapshots = Snapshots(settings, storage, saver, budget, trail)
    hibernation = Hibernation(
        settings,
        sandboxes=sandboxes,
        launches=launches,
        storage=storage,
        saver=saver,
        budget=budget,
        trail=trail,
    )
    files = KeptFiles(
        settings,
        planner=planner,
        launcher=launcher,
        storage=storage,
        walks=walks,
        budget=budget,
        trail=trail,
    )
    workspaces = Workspaces(
        files=files,
        planner=planner,
        snapshots=snapshots,
        unpackers=layers.unpackers,
        storage=storage,
        walks=walks,
        budget=budget,
        trail=trail,
    )
    purger = Purger(
        planner=planner,
        sandboxes=sandboxes,
        snapshots=snapshots,
        hibernation=hibernation,
        held_changes=held_changes,
        usage=usage,
        saver=saver,
        budget=budget,
        storage=storage,
        trail=trail,
    )
    expiry = Expiry(
        settings,
        sessions=sessions,
        snapshots=snapshots,
        hibernation=hibernation,
        workspaces=workspaces,
        storage=storage,
    )
    listing, exporter = AgentListing(storage, planner.team_of), Exporter(storage, packers, trail)
    services = [
        AgentService(policies, listing, exporter, purger),
        ChangeService(held_changes, planner, trail),
        FileService(hibernation, files),
        ProcessService(hibernation),
        SnapshotService(hibernation, snapshots, Diffs(packers, layers), workspaces),
        UsageService(usage),
    ]
    await purger.follow_other_nodes()
    polls: list[tuple[Poll, float]] = [
        (expiry.poll, _EXPIRY_SECONDS),
        (purger.follow_other_nodes, _PURGE_SECONDS),
    ]
    return DataParts(hibernation, services, polls)
