"""Servers on loopback, for sandboxes to reach through the proxy."""

import hashlib
import http.server
import json
import socket
import socketserver
import threading


class _Server(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 1024

    allow_reuse_address = True

    def __init__(self, handler, host="127.0.0.1", port=0, tls=None):
        self.tls = tls
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, port), handler)
        self.port = self.server_address[1]
        self.connections = 0
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def verify_request(self, *_):
        self.connections += 1
        return True

    def finish_request(self, request, address):
        if not self.tls:
            return super().finish_request(request, address)
        with self.tls.wrap_socket(request, server_side=True) as secured:
            super().finish_request(secured, address)
            secured.settimeout(1)
            return secured.unwrap()

    def url(self, host="api.test", path="/"):
        return f"{'https' if self.tls else 'http'}://{host}:{self.port}{path}"

    def rule(self, host="api.test", **more):
        return {"allow": f"{host}:{self.port}", **more}

    def spec(self, host="api.test", **more):
        return {"egress": [self.rule(host)], **more}

    def handle_error(self, *_):
        """Tests hang up on purpose."""

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Echo(http.server.BaseHTTPRequestHandler):
    """Answers with what it was asked, as JSON."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def body(self):
        if "chunked" not in self.headers.get("Transfer-Encoding", ""):
            left = int(self.headers.get("Content-Length", 0))
            while left and (data := self.rfile.read(min(left, 1 << 20))):
                left -= len(data)
                yield data
            return
        while size := int(self.rfile.readline(), 16):
            yield self.rfile.read(size)
            self.rfile.readline()
        while self.rfile.readline().strip():
            pass

    def _answer(self):
        for start, route in self.server.routes.items():
            if self.path.startswith(start):
                return route(self)
        digest = hashlib.sha256()
        for data in self.body():
            digest.update(data)
        seen = {"method": self.command, "path": self.path, "headers": dict(self.headers)}
        self.server.requests.append(seen := seen | {"sha256": digest.hexdigest()})
        return self.reply(json.dumps(seen).encode())

    def reply(self, body, headers=(), status=200):
        self.send_response(status)
        for name, value in dict(headers).items():
            self.send_header(name, value)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = _answer

    def log_message(self, *_):
        pass


class WebOrigin(_Server):
    """`routes` maps the start of a path to a function that answers in the echo's place."""

    def __init__(self, host="127.0.0.1", port=0, tls=None):
        self.requests = []
        self.routes = {}
        super().__init__(_Echo, host, port, tls)


class RawOrigin(_Server):
    """Calls `talk` with each connection's socket."""

    def __init__(self, talk, host="127.0.0.1", port=0, tls=None):
        super().__init__(lambda connection, *_: talk(connection), host, port, tls)


def read_head(connection):
    head = b""
    while not head.endswith(b"\r\n\r\n") and (byte := connection.recv(1)):
        head += byte
    return head
