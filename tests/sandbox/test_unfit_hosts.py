"""Each fault is made in namespaces of the test's own. Nothing may run unconfined."""

import json
import sys

import pytest

from nodeagent.supervisor.backends.bubblewrap.backend import explain
from nodeagent.supervisor.processes import remedies
from tests.rigs.accounts import NODEAGENT
from tests.rigs.nodes import Node

MASK_PROC = 'mount --bind /dev/null /proc/kallsyms; mount -t tmpfs none /proc/fs; exec "$@"'
NO_NAMESPACES = (
    "echo 0 >/proc/sys/user/max_user_namespaces; "
    'exec setpriv --inh-caps=-all --ambient-caps=-all "$@"'
)
WITHOUT_NETFILTER = """
import errno, os, sys, pyseccomp as s
rules = s.SyscallFilter(s.ALLOW)
rules.add_rule(s.ERRNO(errno.EPROTONOSUPPORT), "socket", s.Arg(0, s.EQ, 16), s.Arg(2, s.EQ, 12))
rules.load()
os.execv(sys.argv[1], sys.argv[1:])
"""
FAULTS = {
    "masked /proc": (
        {"before": ["unshare", "--mount", "sh", "-c", MASK_PROC, "sh"]},
        [],
        "parts of /proc are masked",
    ),
    "no user namespaces": (
        {"program": "unshare"},
        ["--map-current-user", "--keep-caps", "sh", "-c", NO_NAMESPACES, "sh", NODEAGENT],
        "sysctl -w user.max_user_namespaces",
    ),
    "no bubblewrap": ({"env": {"PATH": "/nowhere"}}, [], "apt-get install bubblewrap"),
}


@pytest.mark.parametrize(("options", "prefix", "remedy"), FAULTS.values(), ids=FAULTS)
def test_the_launch_the_doctor_and_serve_name_the_remedy(user, options, prefix, remedy):
    workspace = user.directory()
    run = ("run", "--workspace", workspace, "--", "touch", "ran")
    refused = user.cli(*prefix, *run, **options)
    assert (refused.returncode, remedy in refused.stderr) == (125, True), refused.stderr
    assert not (workspace / "ran").exists()
    doctor, serve = (user.cli(*prefix, command, **options) for command in ("doctor", "serve"))
    assert (doctor.returncode, remedy in doctor.stdout) == (1, True)
    assert (serve.returncode, remedy in serve.stderr) == (1, True)
    assert user.cli(*run).returncode == 0
    assert (workspace / "ran").exists()


def test_a_kernel_without_nf_tables_is_named(root):
    """To the node, a filter makes netfilter's socket fail as it does on such a kernel."""
    lacking = {"before": [sys.executable, "-c", WITHOUT_NETFILTER]}
    refused, doctor = root.cli("run", "echo", "ran", **lacking), root.cli("doctor", **lacking)
    assert (refused.returncode, refused.stdout, "needs nf_tables" in refused.stderr) == (
        125,
        "",
        True,
    )
    assert (doctor.returncode, "needs nf_tables" in doctor.stdout) == (1, True)
    assert root.cli("run", "--socket-only", "echo", "ran", **lacking).stdout == "ran\n"


def test_ubuntus_apparmor_rule_is_named(monkeypatch, tmp_path):
    """This kernel has no such rule, so the switch and bubblewrap's words are stand-ins."""
    switch = tmp_path / "kernel/apparmor_restrict_unprivileged_userns"
    switch.parent.mkdir()
    monkeypatch.setattr(remedies, "_SYSCTLS", tmp_path)
    words = "bwrap: setting up uid map: Permission denied"
    assert "AppArmor" not in str(explain(words))
    switch.write_text("1\n")
    assert "AppArmor forbids user namespaces" in str(explain(words))


def test_a_host_without_bubblewrap_can_still_explain_policy(user):
    result = user.cli("policy", "check", "a.test", env={"PATH": "/nowhere"})
    assert result.stdout == "deny a.test:443: no rule allows a.test:443\n"


def test_the_doctor_passes_a_fit_host(anyone):
    result = anyone.cli("doctor", "--json")
    findings = {each["check"]: each["status"] for each in json.loads(result.stdout)}
    assert result.returncode == 0
    assert [findings[check] for check in ("sandbox", "proxy", "caps")] == ["ok"] * 3


@pytest.mark.parametrize("cap", [("--memory", "1Gi"), ("--pids", "100"), ("--cpus", "1")])
def test_with_no_cgroup_a_cap_that_was_asked_for_is_refused(user_without_cgroup, cap):
    result = user_without_cgroup.cli("run", *cap, "--", "echo", "ran")
    assert (result.returncode, result.stdout) == (125, "")
    assert f"{cap[0]}: cannot be enforced" in result.stderr


def test_with_no_cgroup_default_caps_warn_and_show_as_not_enforced(user_without_cgroup):
    busy = "b'x' * (40 << 20); sum(range(3_000_000))"
    result = user_without_cgroup.cli("run", "--json", "--disk", "8Mi", "python3", "-c", busy)
    report = json.loads(result.stdout)
    assert result.stderr.startswith("nodeagent: warning: the default caps on memory, pids, cpus")
    assert result.stderr.count("\n") == 1
    assert report["isolation"]["not_enforced"] == ["memory", "pids", "cpus"]
    assert report["usage"]["memory_peak_bytes"] > 40 << 20
    assert report["usage"]["cpu_seconds"] > 0
    assert "cannot be capped" in user_without_cgroup.cli("doctor").stdout


def test_serve_starts_uncapped_only_if_its_config_says_so(user_without_cgroup):
    refused = user_without_cgroup.cli("serve")
    assert (refused.returncode, "allow_uncapped" in refused.stderr) == (1, True)
    with Node(user_without_cgroup, {"allow_uncapped": True}) as node:
        with node.client.launch(["sleep", "1000"]) as sandbox:
            assert sandbox.info().usage.tasks == 2
        assert "not enforced" in node.log
