import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from nodeagent.model.errors import SessionBusyError
from nodeagent.supervisor.volume.leases import Leases
from nodeagent.supervisor.volume.liveness import LivenessLock


@pytest.fixture
def nodes(tmp_path):
    made = []

    def make(term=100, kernel=None):
        made.append(liveness := LivenessLock(tmp_path / "locks"))
        if kernel:
            liveness.name = f"{kernel}-{liveness.name.partition('-')[2]}"
        return Leases(liveness, term), liveness

    return make


def age(path, seconds):
    for file in path.iterdir():
        os.utime(file, (0, time.time() - seconds))


def test_a_released_lease_is_free_at_once_and_old_ones_do_not_pile_up(nodes, tmp_path):
    (one, _), (other, _), path = nodes(), nodes(), tmp_path / "lease"
    for _ in range(5):
        lease = one.take(path)
        for leases in (one, other):
            with pytest.raises(SessionBusyError):
                leases.take(path)
        lease.release()
        other.take(path).release()
    assert len(os.listdir(path)) == 2


def test_a_dead_holder_is_proved_so_only_on_the_same_kernel(nodes, tmp_path):
    for kernel in (None, "another"):
        (holder, liveness), path = nodes(kernel=kernel), tmp_path / f"{kernel}"
        holder.take(path)
        os.close(liveness.fd)
        assert nodes()[0].latest(path).is_live is bool(kernel)


def test_a_takeover_waits_for_two_of_the_holders_own_terms(nodes, tmp_path):
    (holder, _), (hasty, _), path = nodes(term=100), nodes(term=1), tmp_path / "lease"
    lease = holder.take(path)
    age(path, 150)
    with pytest.raises(SessionBusyError, match="another node"):
        hasty.take(path)
    assert lease.renew()
    age(path, 201)
    taken = hasty.take(path)
    assert (lease.renew(), taken.renew()) == (False, True)
    lease.release()
    assert holder.latest(path).name == taken.claim.name


def test_a_lease_is_lost_with_its_directory_even_if_another_takes_its_number(nodes, tmp_path):
    (holder, _), (other, _), path = nodes(), nodes(), tmp_path / "lease"
    lease = holder.take(path)
    shutil.rmtree(path)
    assert not lease.renew_cheaply()
    taken = other.take(path)
    assert taken.claim.number == lease.claim.number
    assert (lease.renew_cheaply(), taken.renew_cheaply()) == (False, True)


def test_no_two_hold_it_at_once(nodes, tmp_path):
    holders, most = [], []

    def contend(leases):
        for _ in range(300):
            try:
                lease = leases.take(tmp_path / "lease")
            except SessionBusyError:
                continue
            holders.append(lease)
            time.sleep(0)
            most.append(len(holders))
            holders.remove(lease)
            lease.release()

    list(ThreadPoolExecutor(6).map(contend, [nodes()[0] for _ in range(6)]))
    assert set(most) == {1}
