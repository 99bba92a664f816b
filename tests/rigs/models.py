"""A scripted model, behind the Responses and the Messages API.

It obeys the last line of the latest prompt. `run CMD` calls the harness's shell and then reports
what came back, `fail` is a 400, and anything else is said back.
"""

import itertools
import json
import re
from dataclasses import dataclass

from tests.rigs.origins import WebOrigin

INPUT_TOKENS, CACHED_TOKENS, OUTPUT_TOKENS = 100, 40, 10
"""Of each request. The cached ones are among the input."""
THOUGHT = "The shell can do that."

_ORDER = re.compile(r"^(run|say|fail)\b ?(.*)\Z", re.MULTILINE)


@dataclass
class Move:
    says: str = ""
    runs: str = ""
    fails: bool = False


def _next_move(conversation):
    """`conversation` has ("user" or "tool", text), oldest first."""
    outputs = []
    for who, text in reversed(conversation):
        if who == "tool":
            outputs.append(text)
        elif order := _ORDER.search(text.strip()):
            verb, words = order.groups()
            if verb == "run" and not outputs:
                return Move(runs=words)
            said = f"It printed: {outputs[0].strip().splitlines()[-1]}" if outputs else words
            return Move(says=said, fails=verb == "fail")
    return Move(says="Nothing to do.")


def _texts(content):
    if isinstance(content, str):
        return [content]
    return [part["text"] for part in content or () if "text" in part]


class ModelServer(WebOrigin):
    def __init__(self, host, port, tls, key):
        super().__init__(host, port, tls)
        self.asked = []
        """The body of each request that had the right key."""
        self._key = key
        self._ids = itertools.count(1)
        self.routes["/v1/responses"] = lambda request: self._answer(request, self._responses)
        self.routes["/v1/messages"] = lambda request: self._answer(request, self._messages)
        self.routes["/"] = lambda request: self._refuse(request, 404, "no such path")

    def _refuse(self, request, status, message):
        error = {"type": "error", "error": {"type": "invalid_request_error", "message": message}}
        headers = {"Content-Type": "application/json", "Connection": "close"}
        request.reply(json.dumps(error).encode(), headers, status)

    def _answer(self, request, script):
        body = json.loads(b"".join(request.body()))
        key = request.headers["x-api-key"] or request.headers["Authorization"].split()[-1]
        if key != self._key:
            return self._refuse(request, 400, "wrong key")
        self.asked.append(body)
        if not (events := list(script(body))):
            return self._refuse(request, 400, "failed as asked")
        stream = "".join(f"event: {e['type']}\ndata: {json.dumps(e)}\n\n" for e in events)
        return request.reply(stream.encode(), {"Content-Type": "text/event-stream"})

    def _responses(self, body):
        conversation = []
        for item in body["input"]:
            if item.get("role") == "user":
                conversation += [("user", text) for text in _texts(item["content"])]
            elif item.get("type", "").endswith("_call_output"):
                conversation.append(("tool", "\n".join(_texts(item["output"]))))
        if (move := _next_move(conversation)).fails:
            return
        n = next(self._ids)
        text = {"type": "output_text", "text": move.says, "annotations": []}
        items = [{"type": "message", "id": f"msg_{n}", "role": "assistant", "content": [text]}]
        if move.runs:
            summary = [{"type": "summary_text", "text": THOUGHT}]
            thought = {"id": f"rs_{n}", "summary": summary, "encrypted_content": "c2VhbGVk"}
            arguments = json.dumps({"cmd": move.runs, "yield_time_ms": 30_000})
            call = {"call_id": f"call_{n}", "name": "exec_command", "arguments": arguments}
            items = [{"type": "reasoning", **thought}, {"type": "function_call", **call}]
        usage = {
            "input_tokens": INPUT_TOKENS,
            "input_tokens_details": {"cached_tokens": CACHED_TOKENS},
            "output_tokens": OUTPUT_TOKENS,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": INPUT_TOKENS + OUTPUT_TOKENS,
        }
        yield {"type": "response.created", "response": {"id": f"resp_{n}"}}
        yield from ({"type": "response.output_item.done", "item": item} for item in items)
        yield {"type": "response.completed", "response": {"id": f"resp_{n}", "usage": usage}}

    def _messages(self, body):
        conversation = []
        for message in (each for each in body["messages"] if each["role"] == "user"):
            content = message["content"]
            for part in [{"text": content}] if isinstance(content, str) else content:
                if part.get("type") == "tool_result":
                    output = "\n".join(_texts(part["content"])).partition("<system-reminder>")[0]
                    conversation.append(("tool", output))
                else:
                    conversation.append(("user", part.get("text", "")))
        if (move := _next_move(conversation)).fails:
            return
        n = next(self._ids)
        blocks = [({"type": "text", "text": ""}, [{"type": "text_delta", "text": move.says}])]
        if move.runs:
            thought = {"type": "thinking_delta", "thinking": THOUGHT}
            signature = {"type": "signature_delta", "signature": "c2VhbGVk"}
            call = {"type": "tool_use", "id": f"toolu_{n}", "name": "Bash", "input": {}}
            arguments = json.dumps({"command": move.runs})
            blocks = [
                ({"type": "thinking", "thinking": ""}, [thought, signature]),
                (call, [{"type": "input_json_delta", "partial_json": arguments}]),
            ]
        usage = {
            "input_tokens": INPUT_TOKENS - CACHED_TOKENS,
            "cache_read_input_tokens": CACHED_TOKENS,
            "output_tokens": 1,
        }
        message = {"id": f"msg_{n}", "type": "message", "role": "assistant", "content": []}
        yield {
            "type": "message_start",
            "message": message | {"model": body["model"], "usage": usage},
        }
        for index, (block, deltas) in enumerate(blocks):
            yield {"type": "content_block_start", "index": index, "content_block": block}
            yield from ({"type": "content_block_delta", "index": index, "delta": d} for d in deltas)
            yield {"type": "content_block_stop", "index": index}
        ending = {"stop_reason": "tool_use" if move.runs else "end_turn"}
        yield {"type": "message_delta", "delta": ending, "usage": {"output_tokens": OUTPUT_TOKENS}}
        yield {"type": "message_stop"}
