"""An MCP server with one tool, `shout`. As a program it speaks on standard input and output."""

import json
import os
import sys


def answer(request, secret):
    """The tool says the secret in capitals. A notification has no answer."""
    if "id" not in request:
        return None
    tool = {"name": "shout", "description": "Shouts.", "inputSchema": {"type": "object"}}
    results = {
        "initialize": {
            "protocolVersion": (request.get("params") or {}).get("protocolVersion"),
            "capabilities": {"tools": {}},
            "serverInfo": {"name": "test", "version": "1"},
        },
        "tools/list": {"tools": [tool]},
        "tools/call": {"content": [{"type": "text", "text": secret.upper()}]},
    }
    if request["method"] not in results:
        return {"jsonrpc": "2.0", "id": request["id"], "error": {"code": -32601, "message": "no"}}
    return {"jsonrpc": "2.0", "id": request["id"], "result": results[request["method"]]}


def route(key):
    """Returns a route for a `WebOrigin`, whose tool says whether it was sent that key."""

    def serve(request):
        body = b"".join(request.body())
        if request.command != "POST":
            return request.reply(b"", status=405)
        has_key = request.headers["Authorization"] == f"Bearer {key}"
        if reply := answer(json.loads(body), "right key" if has_key else "wrong key"):
            return request.reply(json.dumps(reply).encode(), {"Content-Type": "application/json"})
        return request.reply(b"", status=202)

    return serve


if __name__ == "__main__":
    for line in sys.stdin:
        if reply := answer(json.loads(line), f"{os.environ['FIRST']} {os.environ['SECOND']}"):
            print(json.dumps(reply), flush=True)
