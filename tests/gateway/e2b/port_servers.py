"""This runs in a sandbox. Port 8000 does as each request says, and 8001 is a real WebSocket server.

On 8000, the header `x-say` has the bytes to answer with, in hexadecimal, and `x-then` what to do
next. With neither, it answers with what it was asked, as JSON.
"""

import base64
import hashlib
import http.server
import json
import threading
import time

from websockets.exceptions import ConnectionClosed
from websockets.sync.server import serve

OPEN, FLOODED, CLOSES = set(), {}, {}


class Scripted(http.server.BaseHTTPRequestHandler):
    def body(self):
        if "Transfer-Encoding" not in self.headers:
            yield self.rfile.read(int(self.headers.get("Content-Length", 0)))
            return
        while size := int(self.rfile.readline(), 16):
            yield self.rfile.read(size)
            self.rfile.readline()
        self.rfile.readline()

    def answer(self):
        if self.path == "/state":
            return self.reply({"open": [*OPEN], "flooded": FLOODED, "closes": CLOSES})
        if "x-say" not in self.headers:
            digest = hashlib.sha256(b"".join(self.body())).hexdigest()
            return self.reply(
                {"line": self.requestline, "headers": self.headers.items(), "sha256": digest}
            )
        OPEN.add(self.path)
        try:
            key = self.headers.get("Sec-WebSocket-Key", "") + "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
            accept = base64.b64encode(hashlib.sha1(key.encode()).digest())
            self.wfile.write(bytes.fromhex(self.headers["x-say"]).replace(b"ACCEPT", accept))
            then, *piece = self.headers["x-then"].split()
            return getattr(self, then)(*map(bytes.fromhex, piece))
        except (OSError, ValueError):
            return None
        finally:
            OPEN.discard(self.path)

    do_GET = do_HEAD = do_POST = do_PATCH = answer

    def reply(self, value):
        self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" + json.dumps(value).encode())

    def leave(self):
        pass

    def listen(self):
        while self.rfile.read1():
            pass

    def sleep(self):
        time.sleep(1000)

    def echo(self):
        for piece in self.body():
            self.wfile.write(piece)

    def flood(self, piece):
        FLOODED[self.path] = 0
        while True:
            FLOODED[self.path] += self.wfile.write(piece * (65536 // len(piece)))


def talk(client):
    try:
        client.send(json.dumps([client.request.path, [*client.request.headers.raw_items()]]))
        while (message := client.recv()) != "close":
            client.send([b"frag", b"", b"ments"] if message == "fragments" else message)
            if message == "ping":
                client.ping().wait()
                client.send("pong")
        client.close(4000, "as asked")
    except ConnectionClosed:
        pass
    CLOSES[client.request.path] = [client.close_code, client.close_reason]


def choose(_, offered):
    return "two" if "two" in offered else None


web = http.server.ThreadingHTTPServer(("127.0.0.1", 8000), Scripted)
threading.Thread(target=web.serve_forever).start()
with serve(talk, "127.0.0.1", 8001, select_subprotocol=choose, max_size=None) as server:
    print("ready", flush=True)
    server.serve_forever()
