from nodeagent.linux.mountinfo import other_views, parse_mounts
from nodeagent.supervisor.cgroups.own import locate

MOUNTS = parse_mounts(
    "1 0 8:1 / / rw - ext4 /dev/sda rw\n"
    "2 1 8:1 /var/lib /srv/my\\040data rw shared:1 - ext4 /dev/sda rw\n"
    "3 1 8:1 /var/lib/state/part /mnt/part rw - ext4 /dev/sda rw\n"
    "4 1 8:2 /var/lib /mnt/another-disk rw - ext4 /dev/sdb rw\n"
    "5 1 0:5 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw\n"
    "6 1 0:6 /pod /cg/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n"
)


def test_bind_mounts_are_views_of_the_same_files():
    views = {"/var/lib/state", "/srv/my data/state", "/mnt/part"}
    assert other_views("/var/lib/state", MOUNTS) == views
    assert other_views("/srv/my data/state", MOUNTS) == views


def test_our_cgroup_is_found_beneath_the_nodes_root():
    assert locate("0::/kubepods/pod1/c1\n3:cpu,cpuacct:/pod/c1", MOUNTS) == {
        "": "/sys/fs/cgroup/kubepods/pod1/c1",
        "cpu": "/cg/cpu,cpuacct/c1",
        "cpuacct": "/cg/cpu,cpuacct/c1",
    }


def test_a_cgroup_that_no_mount_shows_is_not_guessed_at():
    assert locate("0::/../other\n3:cpu,cpuacct:/elsewhere", MOUNTS) == {}
