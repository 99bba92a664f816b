"""A tour that needs no network: a sandbox reaches one API, is refused another, and hits a cap."""

import http.server
import sys
import tempfile
import textwrap
import threading
from pathlib import Path

from nodeagent import Client, NodeagentError

AGENT = """
import getpass, os, socket, sys, urllib.error, urllib.request

print("I am", getpass.getuser(), "in", os.getcwd())
print("my network interfaces:", *(name for _, name in socket.if_nameindex()))
for url in sys.argv[1:]:
    try:
        print(url, "->", urllib.request.urlopen(url).read().decode())
    except urllib.error.HTTPError as error:
        print(url, "->", error.code, error.reason)
"""
HOG = "print('taking 256 MiB', flush=True); memory = b'x' * (256 << 20)"


class Weather(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b'{"forecast": "sunny"}')

    def log_message(self, *_):
        pass


def show(result):
    print(textwrap.indent((result.stdout + result.stderr).decode(), "   | "), end="")
    for verdict in result.egress:
        print(f"   {verdict.verdict} {verdict.host}:{verdict.port}: {verdict.reason}")
    print(f"   {result.message or result.reason}, exit status {result.exit_code}")
    print(f"   {result.usage.wall_seconds:.2f} s, {result.usage.memory_peak_bytes >> 20} MiB\n")


def reach_the_api(node, port):
    print("1. A program may reach weather.test, and tries elsewhere.test too.")
    urls = [f"http://{host}:{port}/today" for host in ("weather.test", "elsewhere.test")]
    spec = {"egress": [{"allow": f"weather.test:{port}"}]}
    result = node.run(["python3", "-c", AGENT, *urls], spec)
    show(result)
    return [verdict.verdict for verdict in result.egress] == ["allow", "deny"]


def hit_the_cap(node):
    print("2. A program takes more memory than its cap of 64 MiB.")
    if why := node.describe().not_enforced.get("memory"):
        print(f"   Not shown, since memory cannot be capped here: {why}.\n")
        return True
    result = node.run(["python3", "-c", HOG], {"limits": {"memory": "64Mi"}})
    show(result)
    return result.reason == "out_of_memory"


def main():
    api = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Weather)
    threading.Thread(target=api.serve_forever, daemon=True).start()
    with tempfile.TemporaryDirectory() as directory:
        config = Path(directory, "config.yaml")
        config.write_text(
            "listen: [unix:api.sock]\n"  # No node is there, so the client starts a private one.
            "state_dir: state\n"
            "network: {hosts: {weather.test: 127.0.0.1, elsewhere.test: 127.0.0.1}}\n"
        )
        with Client(config=config) as node:
            as_expected = [reach_the_api(node, api.server_port), hit_the_cap(node)]
    if not all(as_expected):
        sys.exit("That is not what should have happened. Try: ./dev nodeagent doctor")
    print("Now try: ./dev run -it -- bash")


if __name__ == "__main__":
    try:
        main()
    except NodeagentError as error:
        sys.exit(f"nodeagent: {error}")
