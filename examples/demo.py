"""A tour with no network: a sandbox reaches an API, uses a key, hits a cap, forks, survives."""

import contextlib
import http.server
import secrets
import subprocess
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
SPY = """
import os, sys, urllib.request

print("my key:", os.environ["WEATHER_KEY"])
request = urllib.request.Request(sys.argv[1], headers={"X-Api-Key": os.environ["WEATHER_KEY"]})
print("the API says:", urllib.request.urlopen(request).read().decode())
"""
KEY = f"real-{secrets.token_hex(8)}"
HOG = "print('taking 256 MiB', flush=True); memory = b'x' * (256 << 20)"


class Weather(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        if key := self.headers["X-Api-Key"]:
            self.wfile.write(f"your key {key} is {'good' if key == KEY else 'wrong'}".encode())
        else:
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


def use_a_key(node, port):
    print(f"2. A program logs in with the key {KEY}, which only the proxy has.")
    spec = {
        "egress": [{"allow": f"weather.test:{port}"}],
        "credentials": [{"env": "WEATHER_KEY", "secret": "weather"}],
    }
    result = node.run(["python3", "-c", SPY, f"http://weather.test:{port}/login"], spec)
    show(result)
    return b"is good" in result.stdout and KEY.encode() not in result.stdout


def hit_the_cap(node):
    print("3. A program takes more memory than its cap of 64 MiB.")
    if why := node.describe().not_enforced.get("memory"):
        print(f"   Not shown, since memory cannot be capped here: {why}.\n")
        return True
    result = node.run(["python3", "-c", HOG], {"limits": {"memory": "64Mi"}})
    show(result)
    return result.reason == "out_of_memory"


def fork_a_sandbox(node):
    print("4. Two forks start from one snapshot, and neither sees the other's change.")
    with node.launch() as original:
        original.files.write("picnic", "bread\n")
        original.snapshot("basket")
    spec, seen = {"snapshot": "basket"}, []
    with node.launch(spec=spec) as first, node.launch(spec=spec) as second:
        for fork, food in (first, "cheese"), (second, "plums"):
            print(f"   {fork.id} adds {food}")
            fork.shell(f"echo {food} >>picnic")
        for fork in first, second:
            print(f"   the diff of {fork.id}:")
            print(textwrap.indent(fork.patch(".").decode(), "   | "), end="")
            seen.append(fork.files.read("picnic"))
    print()
    return seen == [b"bread\ncheese\n", b"bread\nplums\n"]


@contextlib.contextmanager
def supervisor(config):
    command = [sys.executable, "-m", "nodeagent", "--config", config, "serve"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            while "listening on" not in (line := process.stderr.readline()):
                print(line, end="")
                if not line:
                    raise NodeagentError("the supervisor did not start")
            with Client(config=config) as node:
                yield process, node.session("demo", "tour")
        finally:
            process.terminate()


def survive_a_crash(config):
    print("5. A harness is in the middle of a turn when its supervisor is killed.")
    harness = {"command": ["python3", "-c", Path(__file__).with_name("harness.py").read_text()]}
    spec = {"harnesses": {"shell": harness}}
    with supervisor(config) as (process, session):
        session.turn("echo 'a note from turn 1' >note", "shell", spec)
        session.start("sleep 1000", "shell", spec)
        next(each for each in session.events() if each["type"] == "response.output_item.done")
        process.kill()
    print("   SIGKILL. A new supervisor takes the volume, and the session goes on.")
    with supervisor(config) as (_, session):
        session.turn("cat note", "shell", spec)
        turns = session.history().turns
    for turn in turns:
        print(f"   > {turn.input[0]['content'][0]['text']} ({turn.response['status']})")
        for item in turn.response["output"][1:]:
            text = item["output"] if "output" in item else item["content"][0]["text"]
            print(textwrap.indent(text.strip(), "   | "), end="\n" * bool(text))
    print()
    return [turn.response["status"] for turn in turns] == ["completed", "incomplete", "completed"]


def main():
    api = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Weather)
    threading.Thread(target=api.serve_forever, daemon=True).start()
    port = api.server_port
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "key").write_text(KEY)
        config = Path(directory, "config.yaml")
        config.write_text(
            "listen: [unix:api.sock]\n"  # No node is there, so the client starts a private one.
            "state_dir: state\n"
            "network: {hosts: {weather.test: 127.0.0.1, elsewhere.test: 127.0.0.1}}\n"
            "secrets:\n"
            "  weather:\n"
            "    file: key\n"
            f"    hosts: [weather.test:{port}]\n"
            "    allow_plaintext: true\n"  # Only because this API has no TLS.
        )
        with Client(config=config) as node:
            as_expected = [reach_the_api(node, port), use_a_key(node, port), hit_the_cap(node)]
            as_expected.append(fork_a_sandbox(node))
        config.write_text("listen: [unix:api.sock]\nstate_dir: state\nallow_uncapped: true\n")
        as_expected.append(survive_a_crash(config))
    if not all(as_expected):
        sys.exit("That is not what should have happened. Try: ./dev nodeagent doctor")
    print("Now try: ./dev run -it -- bash")


if __name__ == "__main__":
    try:
        main()
    except NodeagentError as error:
        sys.exit(f"nodeagent: {error}")
