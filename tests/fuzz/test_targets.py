import pytest

from tests.fuzz.targets import TARGETS


@pytest.mark.parametrize("name", TARGETS)
def test_each_target_gets_through_its_samples(name):
    function, samples = TARGETS[name]
    assert all(map(function, samples))
