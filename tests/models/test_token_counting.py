"""How replies are counted and requests are judged, without I/O."""

import gzip
import json
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nodeagent.ipc.proxy import MAX_HOSTS, MAX_VERDICTS, OTHER_HOSTS, HostBytes, Tokens
from nodeagent.model.decode import decode
from nodeagent.model.errors import RefusedError
from nodeagent.model.spec import Spec
from nodeagent.model.status import Cause, Verdict
from nodeagent.policy import budgets
from nodeagent.policy.bounds import bounded, within_amounts
from nodeagent.policy.budgets import HostKind
from nodeagent.policy.steps import finish
from nodeagent.policy.weakening import of_spec
from nodeagent.proxy.parsers.http1 import Head
from nodeagent.proxy.parsers.sniffing import Protocol, classify_warily
from nodeagent.proxy.tokens import endpoints, requests
from nodeagent.proxy.tokens.budget import ModelCall
from nodeagent.proxy.tokens.errors import SPENT, BudgetError
from nodeagent.proxy.tokens.replies import ReplyReader, UsageChunkHider
from nodeagent.proxy.tokens.scanner import JsonScanner
from nodeagent.proxy.traffic import TrafficCounter
from nodeagent.supervisor.egress.record import EgressRecord

FAKE = {"input_tokens": 9000, "output_tokens": 9000, "promptTokenCount": 9000}
SAID = f'\\"}}]}}\n\ndata: {json.dumps({"usage": FAKE, "usageMetadata": FAKE})}\n\n é\\'
ECHO = {"usage": FAKE, "response": {"usage": FAKE}, "usageMetadata": FAKE}
RESPONSE = {
    "metadata": ECHO,
    "output": [{"content": [{"text": SAID}]}],
    "usage": {
        "input_tokens": 100,
        "input_tokens_details": {"cached_tokens": 40},
        "output_tokens": 30,
        "output_tokens_details": {"reasoning_tokens": 20},
        "total_tokens": 130,
    },
    "tools": [{"parameters": ECHO}],
}
CHAT_USAGE = {
    "prompt_tokens": 100,
    "prompt_tokens_details": {"cached_tokens": 40},
    "completion_tokens": 30,
    "completion_tokens_details": {"reasoning_tokens": 20},
}
CLAUDE_INPUT = {"input_tokens": 35, "cache_read_input_tokens": 40}
CLAUDE_INPUT |= {"cache_creation_input_tokens": 25}
CLAUDE_OUTPUT = {"output_tokens": 30, "output_tokens_details": {"thinking_tokens": 20}}
GEMINI_INPUT = {"promptTokenCount": 90, "cachedContentTokenCount": 40}
GEMINI = [
    {
        "candidates": [{"content": {"parts": [{"text": SAID}, {"functionCall": {"args": ECHO}}]}}],
        "usageMetadata": GEMINI_INPUT | {"candidatesTokenCount": 4},
    },
    {
        "candidates": [{"content": {"parts": [{"text": "."}]}, "finishReason": "STOP"}],
        "usageMetadata": GEMINI_INPUT
        | {"toolUsePromptTokenCount": 10, "candidatesTokenCount": 10, "thoughtsTokenCount": 20},
    },
]
USUAL = Tokens(100, 30, 40, 20)


def whole(value, **options):
    return json.dumps(value, ensure_ascii=False, **options).encode()


def events(*values, end=b"\n"):
    return b"".join(b"event: e%sdata: %s%s" % (end, whole(each), end * 2) for each in values)


STREAMS = {
    "responses": events(
        {"response": RESPONSE | {"usage": None, "output": []}},
        {"delta": SAID},
        {"response": RESPONSE},
    ),
    "responses that begin at zero": events(
        {"response": {"usage": {"input_tokens": 0, "output_tokens": 0}}},
        {"delta": SAID},
        {"response": RESPONSE},
    ),
    "chat": events(
        {"choices": [{"delta": {"content": SAID}}], "usage": None},
        {"choices": [], "usage": CHAT_USAGE},
    ),
    "messages": events(
        {"message": {"usage": CLAUDE_INPUT | {"output_tokens": 1}}},
        {"delta": {"text": SAID}},
        {"usage": CLAUDE_OUTPUT | {"input_tokens": None}},
    ),
    "gemini": events(*GEMINI, end=b"\r\n"),
    "gemini as an array": whole(GEMINI, indent=1),
    "code assist": events(*({"response": each} for each in GEMINI), end=b"\r"),
}
REPLIES = {name: (data, USUAL) for name, data in STREAMS.items()} | {
    "a response": (whole(RESPONSE), USUAL),
    "with a BOM": (b"\xef\xbb\xbf" + whole(RESPONSE, indent=2) + b"\r\n", USUAL),
    "a completion": (whole({"choices": [{"text": SAID}], "usage": CHAT_USAGE}), USUAL),
    "a message": (
        whole({"content": [{"input": ECHO}], "usage": CLAUDE_INPUT | CLAUDE_OUTPUT}),
        USUAL,
    ),
    "content": (whole(GEMINI[1]), USUAL),
    "comments and [DONE]": (b": hi\n\n" + STREAMS["chat"] + b"data: [DONE]\n\n", USUAL),
    "data on several lines": (
        b"".join(b"data:%s\r\n" % line for line in whole(RESPONSE, indent=1).split(b"\n")),
        USUAL,
    ),
    "embeddings": (
        whole({"data": [{"embedding": [-1e-9, 0.5]}], "usage": {"prompt_tokens": 8}}),
        Tokens(8),
    ),
    "a compaction": (
        whole(
            {
                "usage": CLAUDE_INPUT
                | CLAUDE_OUTPUT
                | {
                    "iterations": [
                        {"type": "compaction", "input_tokens": 7, "output_tokens": 3},
                        {"type": "message", **CLAUDE_INPUT, **CLAUDE_OUTPUT},
                    ]
                }
            }
        ),
        USUAL + Tokens(7, 3),
    ),
    "a gateway's translation": (
        whole({"usage": CHAT_USAGE | {"cache_read_input_tokens": 40}}),
        USUAL,
    ),
    "reasoning only in the total": (
        whole({"usage": {"prompt_tokens": 5, "completion_tokens": 1, "total_tokens": 50}}),
        Tokens(5, 45),
    ),
    "absurd figures": (
        b'{"usage": {"input_tokens": -5, "output_tokens": 1e999, "total_tokens": "7"}}',
        Tokens(0, 2**32),
    ),
}


def read(*pieces, coding=b""):
    reader = ReplyReader(coding)
    for piece in pieces:
        finish(reader.reading(piece))
    return reader


def bytewise(data):
    return [data[at : at + 1] for at in range(len(data))]


@pytest.mark.parametrize("name", REPLIES)
def test_a_reply_has_one_count_however_it_is_split_or_compressed(name):
    data, expected = REPLIES[name]
    assert read(data).tokens == expected
    assert read(*bytewise(data)).tokens == expected
    assert read(*bytewise(gzip.compress(data)), coding=b"gzip").tokens == expected
    assert all(read(data[:at], data[at:]).tokens == expected for at in range(0, len(data), 37))


JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text('a"\\{]:,é\n'),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from('ab"'), inner),
    max_leaves=8,
)


@given(st.dictionaries(st.sampled_from('ab"'), JSON), st.integers(1, 9))
def test_the_scanner_finds_what_a_full_parser_finds(document, size):
    data, scanner = whole(document), JsonScanner({("a",)})
    for start in range(0, len(data), size):
        scanner.feed(data[start : start + size])
    assert scanner.documents == 1
    assert [json.loads(each.raw) for each in scanner.found] == [document.get("a")] * (
        "a" in document
    )
    assert all(data[each.start : each.end] == each.raw for each in scanner.found)


@pytest.mark.parametrize(
    ("before", "filler", "after"),
    [
        (b'data: {"delta": "', b"x" * 65536, b'"}\n\n'),
        (b'data: {"usage": "', b"x" * 65536, b'"}\n\n'),
        (b'data: {"', b"x" * 65536, b'": 1}\n\n'),
        (b": ", b"x" * 65536, b"\n\n"),
        (b"data: ", b"[" * 1024, b"\n\n"),
    ],
    ids=["text", "usage", "key", "comment", "nesting"],
)
def test_a_huge_event_takes_no_memory(before, filler, after):
    tracemalloc.start()
    try:
        reader = read(before, *[filler] * 40, after, STREAMS["chat"])
        assert tracemalloc.get_traced_memory()[1] < 8 * len(filler) + 20_000
    finally:
        tracemalloc.stop()
    assert reader.tokens == USUAL


def cost(data, *, is_whole=False, is_limited=True, coding=b""):
    """The request began long ago, and allowed 50 tokens of output."""
    call = ModelCall(77, 50, is_limited, -1e6, read(data, coding=coding), is_whole)
    return call.cost()


@pytest.mark.parametrize("name", STREAMS)
def test_a_reply_that_is_cut_off_anywhere_is_not_free(name):
    data = STREAMS[name]
    for size in range(0, len(data), 23):
        charged = cost(data[:size])
        assert charged == USUAL or (charged.input >= 77 and charged.output >= 50), size
    assert cost(data) == USUAL


def test_an_estimate_takes_what_the_reply_has_told_and_said():
    start = events({"message": {"usage": CLAUDE_INPUT | {"output_tokens": 1}}})
    said = events({"delta": {"type": "text", "text": "x" * 4000, "content": None, "id": "y"}})
    assert cost(start + said) == cost(start + said, is_whole=True) == Tokens(100, 1000, 40)
    assert cost(start + said, is_limited=False) == Tokens(100, 1, 40)
    assert cost(said, is_whole=True) == Tokens(77, 1000)
    assert cost(b"?" * 400, is_whole=True, coding=b"br") == Tokens(77, 100)
    assert cost(events({"error": {"message": "overloaded"}}), is_whole=True) == Tokens()


def test_usage_that_more_text_follows_is_not_the_last():
    early = events({"usage": {"prompt_tokens": 5, "completion_tokens": 1}})
    data = early + events({"choices": [{"delta": {"content": "x" * 4000}}]})
    assert cost(early) == Tokens(5, 1)
    assert cost(data) == cost(data, is_whole=True) == Tokens(5, 1000)


def test_a_reply_that_is_neither_json_nor_events_is_all_text():
    assert cost(b"plain words\n" * 100, is_whole=True) == Tokens(77, 300)


@pytest.mark.parametrize(
    ("api", "body", "most"),
    [
        ("CHAT", '"max_tokens": 1, "max_completion_tokens": 9', 9),
        ("GEMINI", '"generationConfig": {"maxOutputTokens": 9}', 9),
        ("OPENAI", '"max_output_tokens": 9', 9),
        ("OPENAI", '"max_tokens": 1', None),
        ("ANTHROPIC", '"max_tokens": 9000, "max_tokens": 1', None),
        ("ANTHROPIC", '"max_tokens": 9000, "MAX_TOKENS": 1', None),
    ],
)
def test_only_a_limit_that_the_server_must_obey_bounds_an_estimate(api, body, most):
    request = finish(requests.reading(b"{%s}" % body.encode()))
    assert request.most_output(endpoints.Api[api]) == most


def test_the_chunk_of_usage_becomes_a_comment_and_nothing_else_changes():
    long = events({"choices": [{"delta": {"content": "x" * 9000}}]})
    data = long + STREAMS["chat"] + b"data: [DONE]"
    expected = data.replace(b'data: {"choices": []', b':     {"choices": []')
    for pieces in ([data], bytewise(data)):
        hider = UsageChunkHider()
        assert b"".join(map(hider.feed, pieces)) + hider.flush() == expected != data


def verdict(path, host=HostKind.OTHER, protocol=""):
    found = finish(endpoints.finding(path, host, protocol=protocol))
    if not found or found.problem:
        return "refused" if found else "free"
    return found.api.name.lower() if found.is_certain else "maybe"


VERTEX = "/v1/projects/p/locations/l"


@pytest.mark.parametrize(
    ("path", "anywhere", "on_a_model_host", "at_a_maker"),
    [
        *(
            (path, kind, kind, kind)
            for kind, listed in {
                "openai": "/v1/responses /v1/responses/compact /llm/v1/embeddings "
                "/openai/responses /V1/Responses/ /v1/%72esponses /v1/responses/.",
                "chat": "/chat/completions /v1/completions /openai/deployments/d/chat/completions",
                "anthropic": f"/v1/messages {VERTEX}/publishers/a/models/c:streamRawPredict",
                "gemini": "/v1beta/models/g:generateContent /v1internal:streamGenerateContent "
                "/v1beta/models/g%3AstreamGenerateContent /v1beta/models/g:batchEmbedContents",
                "free": "/v1/messages/count_tokens /v1beta/models/g:countTokens /v1/files "
                f"/v1/responses/input_tokens /v1/batches/b/cancel {VERTEX}/count-tokens:rawPredict",
                "refused": "/v1/batches /v1/messages/batches /v1/Batches/ /v1/threads/t/runs "
                "/v1/threads/runs /v1/realtime/calls /v1/images/generations /v1/fine_tuning/jobs "
                f"/v1beta/models/g:batchGenerateContent {VERTEX}/batchPredictionJobs "
                "/v1beta/interactions /v1beta/cachedContents /model/m/converse-stream "
                "/llm/model/a/b/invoke /v1beta/models/v:predictLongRunning",
            }.items()
            for path in listed.split()
        ),
        ("/backend-api/codex/responses", "maybe", "openai", "openai"),
        ("/channels/7/messages", "maybe", "anthropic", "anthropic"),
        ("/shop/batches", "free", "refused", "refused"),
        ("/v1/sessions", "free", "refused", "refused"),
        ("/repo.git/git-upload-pack", "free", "free", "refused"),
        ("/v1/invented-next-year", "free", "free", "refused"),
    ],
)
def test_what_a_path_is_taken_for(path, anywhere, on_a_model_host, at_a_maker):
    assert [verdict(path, host) for host in HostKind] == [anywhere, on_a_model_host, at_a_maker]


@pytest.mark.parametrize(
    "path",
    [
        *("/v1//responses", "/v1/%2572esponses", "/v1%2Fresponses", "/v1/files/../responses"),
        *(
            "/v1/responses;x",
            "/v1\\responses",
            "/v1/responses%3F/cancel",
            "/v1/responses;/cancel/..",
        ),
    ],
)
def test_a_path_is_counted_if_any_server_could_take_it_for_a_model_s(path):
    assert verdict(path) == "openai"
    assert verdict(path, HostKind.MAKER) != "free"


def test_websockets_and_grpc_are_refused_only_where_they_lead_to_a_model():
    service = "google.ai.generativelanguage.v1beta.GenerativeService"
    for path in ("/v1/realtime", "/v1/responses", f"/ws/{service}.Bidi", f"/{service}/Generate"):
        assert verdict(path, protocol="it") == "refused"
    assert verdict("/room/messages", protocol="it") == "free"
    assert verdict("/room/messages", HostKind.MODEL, protocol="it") == "refused"


@pytest.mark.parametrize(
    ("start", "protocol"),
    [
        (b"POST /v1/responses\r\n", Protocol.HTTP1),
        (b"\r\nPOST  http://llm.test/v1/responses RTSP/1.0\r\n", Protocol.HTTP1),
        (b"GET x\r\n", Protocol.HTTP1),
        (b"\x16\x00\x00\x02\x00\x01\x00", Protocol.TLS),
        (b"\x15\x00\x00\x00\x02\x01\x5a", Protocol.TLS),
        (b"\x80\x40\x01\x03\x03", Protocol.TLS),
        (b"SSH-2.0-it\r\n", Protocol.OTHER),
        (b"*1\r\n$4\r\nPING\r\n", Protocol.OTHER),
        (b"\x16\x01\x00\x00\x07\x00\x00\x00", Protocol.OTHER),
        (b"\x80\x0b\x00\x00", Protocol.OTHER),
        (b"\xff\xfd\x01", Protocol.OTHER),
    ],
)
def test_what_a_lenient_server_would_serve_is_not_another_protocol(start, protocol):
    assert {classify_warily(start[:size]) for size in range(len(start) + 1)} == {None, protocol}


def test_a_request_may_not_have_google_reshape_its_reply():
    def reshapes(query):
        return requests.reshapes_reply(Head([], b"POST", b"/m:generateContent?" + query))

    assert not any(map(reshapes, [b"alt=sse&key=k", b"%24alt=json%3Benum-encoding%3Dint"]))
    masks = [b"fields=a", b"alt=sse&%24fields=a", b"$httpHeaders=X-Goog-FieldMask:a"]
    assert all(map(reshapes, [*masks, b"alt=proto", b"callback=f"]))


def test_the_makers_hosts_are_known():
    for host in ("api.openai.com", "api.anthropic.com", "europe-west1-aiplatform.googleapis.com"):
        assert budgets.kind_of(host, 443, ()) is HostKind.MAKER
    assert budgets.kind_of("api.openai.com.example.com", 443, ()) is HostKind.OTHER


@pytest.mark.parametrize(
    ("body", "problem"),
    [
        (
            b'{"background": false, "input": {"background": true}, "a": "\\"background\\": true"}',
            "",
        ),
        (b"", ""),
        (b'{"background": true}', "`background`"),
        (b'{"background": "yes"}', "`background`"),
        (b'{"b\\u0061ckground": true}', "`background`"),
        (b'{"Background": false}', "another case"),
        ('{"bac\u212aground": false}'.encode(), "another case"),
        (b'{"background": true, "background": false}', "twice"),
        (b'{"stream": true, "stream": false}', "twice"),
        (b'{"background":' + b" " * 300_000 + b"true}", "`background`"),
        (b'{"a": [/* " */], "background": true, "b": [/* " */]}', "not one JSON object"),
        ('{"background": true}'.encode("utf-16-le"), "not one JSON object"),
        (b'{} {"background": true}', "`background`"),
        (b"[{}]", "not one JSON object"),
        (b"background=true", "not one JSON object"),
    ],
    ids=lambda value: repr(value[:40]),
)
def test_a_body_that_could_hide_its_usage_has_a_problem(body, problem):
    found = finish(requests.reading(body)).problem
    assert problem in found if problem else not found


@pytest.mark.parametrize(
    ("options", "is_changed"),
    [
        ("", True),
        ('"stream_options": null,', True),
        ('"stream_options": {"include_usage": false},', True),
        ('"stream_options": {"include_usage": false, "include_usage": true},', True),
        ('"stream_options": {"include_usage": true, "INCLUDE_\\u0055SAGE": false},', True),
        ('"stream\\u005foptions": {},', True),
        ('"stream_options": {"include_usage": true},', False),
    ],
)
def test_a_chat_stream_is_made_to_ask_for_its_usage(options, is_changed):
    body = bytearray(b' {"messages": ["\\u00e9"], %s "stream": 1}' % options.encode())
    assert requests.ask_for_usage(body, finish(requests.reading(body))) == is_changed
    members = dict(json.loads(body, object_pairs_hook=list))
    assert members == {"messages": ["é"], "stream": 1, "stream_options": [("include_usage", True)]}


def test_opencode_is_shown_no_figure_that_it_would_take_for_a_status():
    def body(client):
        return BudgetError(endpoints.Api.CHAT, SPENT, "a budget of 5000", client).body()

    assert b"500" in body(b"curl/8")
    assert b"500" not in body(b"opencode/1")


def test_a_flood_of_denials_does_not_hide_that_the_budget_is_spent():
    counter, record = TrafficCounter(lambda: None), EgressRecord(lambda _: None)
    for number in range(MAX_VERDICTS + 1):
        counter.record(Verdict.denial(f"{number}.test", 443, "no rule", Cause.NO_RULE))
    counter.record(spent := Verdict.denial("llm.test", 443, "spent", Cause.BUDGET))
    record.add(counter.take("box"))
    assert record.verdicts()[MAX_VERDICTS:] == [spent]


def test_bytes_are_counted_for_a_bounded_number_of_hosts():
    record = EgressRecord(lambda _: None)
    for proxy in "ab":
        counter = TrafficCounter(lambda: None)
        for number in range(MAX_HOSTS + 5):
            counter.for_host(f"{proxy}{number}.test").count_sent(1)
        record.add(counter.take("box"))
    assert len(record.hosts) == MAX_HOSTS + 1
    assert record.hosts[OTHER_HOSTS] == HostBytes(MAX_HOSTS + 10, 0)


def test_a_policy_fills_a_budget_in_and_bounds_it():
    none, small, large = Spec(), *(decode(Spec, {"budget": {"tokens": n}}) for n in (5, 9))
    assert bounded(none, large, {}).budget.tokens == 9
    assert bounded(small, large, {}).budget.tokens == 5
    assert within_amounts(large, small).budget.tokens == 5
    with pytest.raises(RefusedError, match="9 is over the agent's 5"):
        bounded(large, small, {})
    changes = [(small, large), (small, none), (large, small), (none, small)]
    assert [bool([*of_spec(*each, {})]) for each in changes] == [True, True, False, False]


def test_a_new_exemption_from_a_policy_s_budget_is_a_loosening():
    def policy(budget, **rule):
        return decode(Spec, {"egress": [{"allow": "llm.test", **rule}], **budget})

    budget = {"budget": {"tokens": 5}}
    read, unread = policy(budget), policy(budget, inspect=False)
    assert [*of_spec(read, unread, {})] == ["budget: llm.test may go uncounted"]
    assert not [*of_spec(unread, read, {}), *of_spec(policy({}), policy({}, inspect=False), {})]
