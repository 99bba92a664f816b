"""A scripted model, behind the Responses, Chat Completions, Messages and Gemini APIs.

It obeys the last line of the latest prompt that gives an order:

    say WORDS       says them
    spell WORDS     says them one at a time, each after the test has released `next_word`
    run CMD         calls the harness's shell, and then reports what came back
    call TOOL JSON  does the same with another tool. In Responses, it may be NAMESPACE.NAME
    loop CMD        calls the shell for ever
    fail            is a 400
"""

import itertools
import json
import re
import threading
from dataclasses import dataclass

from tests.rigs.origins import WebOrigin

INPUT_TOKENS, CACHED_TOKENS, OUTPUT_TOKENS = 100, 40, 10
"""Of each request. The cached ones are among the input."""
THOUGHT = "The shell can do that."

_ORDER = re.compile(r"^(run|say|spell|call|loop|fail)\b ?(.*)\Z", re.MULTILINE)


@dataclass
class Move:
    says: str = ""
    is_slow: bool = False
    runs: str = ""
    calls: str = ""
    fails: bool = False

    @property
    def uses_tool(self):
        return bool(self.runs or self.calls)

    def tool(self, shell, **arguments):
        """Returns the name of the tool to call, and its arguments."""
        if self.runs:
            return shell, arguments
        name, _, given = self.calls.partition(" ")
        return name, json.loads(given or "{}")


def _next_move(conversation):
    """`conversation` has ("user" or "tool", text), oldest first."""
    outputs = []
    for who, text in reversed(conversation):
        if who == "tool":
            outputs.append(text)
        elif order := _ORDER.search(text.strip()):
            verb, words = order.groups()
            if verb == "loop" or (verb == "run" and not outputs):
                return Move(runs=words)
            if verb == "call" and not outputs:
                return Move(calls=words)
            last_line = (outputs[0].strip().splitlines() or [""])[-1] if outputs else ""
            said = f"It printed: {last_line}" if outputs else words
            return Move(says=said, is_slow=verb == "spell", fails=verb == "fail")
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
        self.headers = []
        """The headers of those requests."""
        self.tokens = 0
        """The sum of the usage in all of its replies."""
        self.next_word = threading.Semaphore(0)
        self.key = key
        self._ids = itertools.count(1)
        self._counting = threading.Lock()
        for path, script in {
            "/v1/responses": self._responses,
            "/v1/messages": self._messages,
            "/v1/chat/completions": self._chat,
            "/v1beta/models/": self._gemini,
        }.items():
            self.routes[path] = lambda request, script=script: self._answer(request, script)
        self.routes["/"] = lambda request: self._refuse(request, 404, "no such path")

    def _refuse(self, request, status, message):
        error = {"type": "invalid_request_error", "code": status, "message": message}
        headers = {"Content-Type": "application/json", "Connection": "close"}
        request.reply(json.dumps({"type": "error", "error": error}).encode(), headers, status)

    def _answer(self, request, script):
        body, headers = json.loads(b"".join(request.body()) or "{}"), request.headers
        keys = [headers["x-api-key"], headers["x-goog-api-key"], headers["Authorization"]]
        if {key.split()[-1] for key in keys if key} != {self.key}:
            return self._refuse(request, 400, "wrong key")
        if "count" in request.path.lower() or request.command != "POST":
            return self._refuse(request, 404, "no such path")
        self.asked.append(body)
        self.headers.append(headers)
        if (first := next(events := script(body), None)) is None:
            return self._refuse(request, 400, "failed as asked")
        with self._counting:
            self.tokens += INPUT_TOKENS + OUTPUT_TOKENS
        if ":generateContent" in request.path:
            return request.reply(json.dumps(_whole_reply([first, *events])).encode())
        request.send_response(200)
        request.send_header("Content-Type", "text/event-stream")
        request.send_header("Transfer-Encoding", "chunked")
        request.end_headers()
        for event in itertools.chain([first], events):
            name = f"event: {event['type']}\n" if "type" in event else ""
            data = f"{name}data: {json.dumps(event) if event else '[DONE]'}\n\n".encode()
            request.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))
        return request.wfile.write(b"0\r\n\r\n")

    def _words(self, move):
        if not move.is_slow:
            yield move.says
            return
        for index, word in enumerate(re.findall(r"\s*\S+", move.says)):
            assert not index or self.next_word.acquire(timeout=120)
            yield word

    def _responses(self, body):
        conversation = []
        for item in body["input"]:
            if item.get("role") == "user":
                conversation += [("user", text) for text in _texts(item["content"])]
            elif item.get("type", "").endswith("_call_output"):
                conversation.append(("tool", "\n".join(_texts(item.get("output")))))
        if (move := _next_move(conversation)).fails:
            return
        n = next(self._ids)
        yield {"type": "response.created", "response": {"id": f"resp_{n}"}}
        if move.uses_tool:
            yield from _thought_and_call(n, move)
        else:
            item = {"type": "message", "id": f"msg_{n}", "role": "assistant", "content": []}
            yield {"type": "response.output_item.added", "item": item}
            for word in self._words(move):
                yield {"type": "response.output_text.delta", "item_id": item["id"], "delta": word}
            text = {"type": "output_text", "text": move.says, "annotations": []}
            yield {"type": "response.output_item.done", "item": item | {"content": [text]}}
        usage = {
            "input_tokens": INPUT_TOKENS,
            "input_tokens_details": {"cached_tokens": CACHED_TOKENS},
            "output_tokens": OUTPUT_TOKENS,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": INPUT_TOKENS + OUTPUT_TOKENS,
        }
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
        words = ({"type": "text_delta", "text": word} for word in self._words(move))
        blocks = [({"type": "text", "text": ""}, words)]
        if move.uses_tool:
            name, arguments = move.tool("Bash", command=move.runs)
            thought = {"type": "thinking_delta", "thinking": THOUGHT}
            signature = {"type": "signature_delta", "signature": "c2VhbGVk"}
            call = {"type": "tool_use", "id": f"toolu_{n}", "name": name, "input": {}}
            blocks = [
                ({"type": "thinking", "thinking": ""}, [thought, signature]),
                (call, [{"type": "input_json_delta", "partial_json": json.dumps(arguments)}]),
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
        ending = {"stop_reason": "tool_use" if move.uses_tool else "end_turn"}
        yield {"type": "message_delta", "delta": ending, "usage": {"output_tokens": OUTPUT_TOKENS}}
        yield {"type": "message_stop"}

    def _chat(self, body):
        conversation = [
            (message["role"], text)
            for message in body["messages"]
            if message["role"] in ("user", "tool")
            for text in _texts(message["content"])
        ]
        if (move := _next_move(conversation) if body.get("tools") else Move("A title")).fails:
            return
        n = next(self._ids)
        deltas = ({"role": "assistant", "content": word} for word in self._words(move))
        if move.uses_tool:
            name, arguments = move.tool("bash", command=move.runs, description="Runs it")
            function = {"name": name, "arguments": json.dumps(arguments)}
            call = {"index": 0, "id": f"call_{n}", "type": "function", "function": function}
            deltas = [{"role": "assistant", "reasoning_content": THOUGHT}, {"tool_calls": [call]}]
        chunk = {"id": f"chat_{n}", "object": "chat.completion.chunk", "model": body["model"]}
        yield from (chunk | {"choices": [{"index": 0, "delta": delta}]} for delta in deltas)
        ending = {"finish_reason": "tool_calls" if move.uses_tool else "stop"}
        yield chunk | {"choices": [{"index": 0, "delta": {}, **ending}]}
        usage = {
            "prompt_tokens": INPUT_TOKENS,
            "prompt_tokens_details": {"cached_tokens": CACHED_TOKENS},
            "completion_tokens": OUTPUT_TOKENS,
            "total_tokens": INPUT_TOKENS + OUTPUT_TOKENS,
        }
        yield chunk | {"choices": [], "usage": usage}
        yield {}

    def _gemini(self, body):
        conversation = []
        for part in (
            p for each in body["contents"] if each["role"] == "user" for p in each["parts"]
        ):
            if response := part.get("functionResponse", {}).get("response"):
                output = str(response.get("output") or response.get("error"))
                printed = re.search(r"^Output: (.*)", output, re.MULTILINE)
                conversation.append(("tool", printed[1] if printed else output))
            else:
                conversation.append(("user", part.get("text", "")))
        if (move := _next_move(conversation)).fails:
            return
        parts = ({"text": word} for word in self._words(move))
        if move.uses_tool:
            name, arguments = move.tool("run_shell_command", command=move.runs)
            call = {"functionCall": {"name": name, "args": arguments}, "thoughtSignature": "c2Vh"}
            parts = [{"text": THOUGHT, "thought": True}, call]
        usage = {"promptTokenCount": INPUT_TOKENS, "cachedContentTokenCount": CACHED_TOKENS}
        for part in parts:
            content = {"role": "model", "parts": [part]}
            yield {"candidates": [{"content": content}], "usageMetadata": usage}
        totals = {
            "candidatesTokenCount": OUTPUT_TOKENS,
            "totalTokenCount": INPUT_TOKENS + OUTPUT_TOKENS,
        }
        content = {"role": "model", "parts": [{"text": ""}]}
        candidate = {"content": content, "finishReason": "STOP"}
        yield {"candidates": [candidate], "usageMetadata": usage | totals}


def _thought_and_call(n, move):
    summary = [{"type": "summary_text", "text": THOUGHT}]
    thought = {"type": "reasoning", "id": f"rs_{n}", "summary": [], "encrypted_content": "c2VhbGVk"}
    yield {"type": "response.output_item.added", "item": thought}
    place = {"item_id": thought["id"], "summary_index": 0}
    yield {"type": "response.reasoning_summary_part.added", **place}
    yield {"type": "response.reasoning_summary_text.delta", **place, "delta": THOUGHT}
    yield {"type": "response.output_item.done", "item": thought | {"summary": summary}}
    name, arguments = move.tool("exec_command", cmd=move.runs, yield_time_ms=30_000)
    namespace, _, name = name.rpartition(".")
    call = {"call_id": f"call_{n}", "name": name, "arguments": json.dumps(arguments)}
    call |= {"namespace": namespace} if namespace else {}
    yield {"type": "response.output_item.done", "item": {"type": "function_call", **call}}


def _whole_reply(chunks):
    """Joins the chunks of a Gemini stream into the reply that is not streamed."""
    parts = [part for each in chunks for part in each["candidates"][0]["content"]["parts"]]
    candidate = {"content": {"role": "model", "parts": parts[:-1]}, "finishReason": "STOP"}
    return chunks[-1] | {"candidates": [candidate]}
