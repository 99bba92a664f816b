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

    def __init__(self, handler, host="127.0.0.1"):
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, 0), handler)
        self.port = self.server_address[1]
        self.connections = 0
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def verify_request(self, *_):
        self.connections += 1
        return True

    def handle_error(self, *_):
        """Tests hang up on purpose."""

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Echo(http.server.BaseHTTPRequestHandler):
    """Answers with what it was asked, as JSON."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def _body(self):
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
        digest = hashlib.sha256()
        for data in self._body():
            digest.update(data)
        seen = {"method": self.command, "path": self.path, "headers": dict(self.headers)}
        self.server.requests.append(seen := seen | {"sha256": digest.hexdigest()})
        body = json.dumps(seen).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = _answer

    def log_message(self, *_):
        pass


class WebOrigin(_Server):
    def __init__(self, host="127.0.0.1"):
        self.requests = []
        super().__init__(_Echo, host)

    def url(self, host="api.test", path="/"):
        return f"http://{host}:{self.port}{path}"

    def spec(self, host="api.test", **more):
        return {"egress": [{"allow": f"{host}:{self.port}"}], **more}


class RawOrigin(_Server):
    """Calls `talk` with each connection's socket."""

    def __init__(self, talk):
        super().__init__(lambda connection, *_: talk(connection))

    spec = WebOrigin.spec
    url = WebOrigin.url
