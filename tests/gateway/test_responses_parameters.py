"""Which parameters are taken, and which are refused by name."""

import typing

import pytest
from openai.types.responses.response_create_params import ResponseCreateParamsStreaming

from nodeagent.gateway.errors import HttpError
from nodeagent.gateway.responses import parameters

LEAST = {"model": "one", "input": "hi"}


def refused(**given):
    with pytest.raises(HttpError) as caught:
        parameters.read(LEAST | given)
    return caught.value.param, caught.value.code


def test_every_parameter_of_the_sdk_is_either_used_or_refused():
    used = set(parameters.Parameters.__struct_fields__)
    known = typing.get_type_hints(ResponseCreateParamsStreaming).keys()
    assert used < known
    for name in known - used:
        assert refused(**{name: "anything"}) == (name, "unsupported_parameter")


def test_nulls_and_the_apis_defaults_ask_for_nothing():
    usual = {"tools": [], "store": True, "temperature": 1.0, "top_p": None, "metadata": None}
    usual |= {"text": {"format": {"type": "text"}}, "truncation": "disabled", "include": []}
    assert parameters.read(LEAST | usual) == parameters.read(LEAST)


@pytest.mark.parametrize(
    ("given", "code"),
    [
        ({"store": False}, "unsupported_parameter"),
        ({"temperature": 0}, "unsupported_parameter"),
        ({"tools": [{"type": "web_search"}]}, "unsupported_parameter"),
        ({"text": {"format": {"type": "json_object"}}}, "unsupported_parameter"),
        ({"spec": {"egress": [{"allow": "*"}]}}, "unsupported_parameter"),
        ({"model": None}, "missing_required_parameter"),
        ({"model": 5}, "invalid_type"),
        ({"stream": "yes"}, "invalid_type"),
        ({"input": {"role": "user"}}, "invalid_type"),
        ({"metadata": {"a": 1}}, "invalid_type"),
        ({"metadata": dict.fromkeys("abcdefghijklmnopq", "")}, "invalid_type"),
        ({"conversation": "a", "previous_response_id": "b"}, "mutually_exclusive_parameters"),
    ],
)
def test_a_refusal_names_the_parameter(given, code):
    assert refused(**given) == (next(iter(given)), code)
