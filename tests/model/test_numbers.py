"""A number means the same in every form in which JSON, YAML or Python writes it."""

import json
from decimal import Decimal

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from nodeagent.model.config import Config
from nodeagent.model.decode import decode
from nodeagent.model.document import parse_document
from nodeagent.model.errors import InvalidInputError
from nodeagent.model.spec import Spec
from nodeagent.model.units import Cores, Count, Duration, Factor, Size, Whole

KINDS = (Cores, Count, Duration, Factor, Size, Whole, int)


def test_a_json_spec_and_a_config_with_exponents():
    limits = '{"cpus": 5E-01, "memory": 2.5e8, "pids": 1e3, "disk": 1073741824.0}'
    text = f'{{"limits": {limits}, "timeout": 1.5E+2}}'
    for document in (parse_document(text), json.loads(text), json.loads(text, parse_float=Decimal)):
        spec = decode(Spec, document)
        read = {name: getattr(spec.limits, name) for name in json.loads(limits)}
        assert (read, spec.timeout) == (json.loads(limits), 150)
    config = decode(Config, parse_document("overcommit: 15e-1\npool: {size: 0.0e+0}"))
    assert (config.overcommit, config.pool.size) == (1.5, 0)


@pytest.mark.parametrize("text", ["1024.00", "1024.", "+1024", "1_024", "0x400", "1.024e+3"])
def test_each_form_of_yaml_is_read_in_every_field(text):
    assert {decode(kind, parse_document(text)) for kind in KINDS} == {yaml.safe_load(text)}


@pytest.mark.parametrize(
    ("kind", "text", "value"),
    [
        (Size, "1e3Mi", 1000 << 20),
        (Size, "0x1b", 27),
        (Count, "0o17", 15),
        (Count, "010", 10),
        (Cores, "5e2m", 0.5),
        (Cores, f"{0.1:.55f}", 0.1),
        (Duration, "1e3ms", 1),
    ],
)
def test_a_unit_may_follow_any_form(kind, text, value):
    assert decode(kind, text) == value


@given(st.floats(1e-30, 1e18), st.integers(1, 2**53))
def test_any_float_of_python_is_read(fraction, whole):
    assert (decode(Cores, fraction), decode(Factor, fraction)) == (fraction, fraction)
    assert decode(Size, float(whole)) == whole


@pytest.mark.parametrize("kind", KINDS[:-1])
@pytest.mark.parametrize(
    "text", ["1e999", "1e99999999999", "-1e3", "1e", "e3", "NaN", "Infinity", "1__0", "0x", "1,5"]
)
def test_what_is_no_usable_number_is_refused_by_name(kind, text):
    with pytest.raises(InvalidInputError, match=f"field: '{text}' is"):
        decode(kind, text, field="field")


@pytest.mark.parametrize("kind", [Count, Whole, int])
def test_a_fraction_is_no_count(kind):
    with pytest.raises(InvalidInputError, match="not a whole number"):
        decode(kind, "15e-1")
