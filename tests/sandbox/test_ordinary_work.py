import pytest

POOL = "import multiprocessing as m; print(sum(m.Pool(3).map(abs, [-1, -2, -3])))"
SERVER = """
import http.server, threading, urllib.request
server = http.server.HTTPServer(("127.0.0.1", 80), http.server.SimpleHTTPRequestHandler)
threading.Thread(target=server.serve_forever, daemon=True).start()
print({urllib.request.urlopen(f"http://{host}/").status for host in ("localhost", "127.0.0.1")})
"""
WORK = {
    "awk": ("echo a b | awk '{print $2}'", "b"),
    "whoami": ("whoami", "agent"),
    "ssh": ("ssh -G x 2>/dev/null | grep '^user '", "user agent"),
    "home": ("touch ~/x && ls ~", "x"),
    "node": ("node -e 'console.log(os.userInfo().username)'", "agent"),
    "node child": ("node -p 'child_process.execSync(\"echo hi\").toString()'", "hi"),
    "process pool": (f"python3 -c '{POOL}'", "6"),
    "gcc": ("echo 'int main() { return 7; }' >a.c; cc a.c; ./a.out || echo $?", "7"),
    "git": (
        "git init -q; touch a; git add a; git -c user.name=a -c user.email=a@example.com "
        "commit -qm first; git clone -q . /tmp/copy; git -C /tmp/copy log --format=%s",
        "first",
    ),
    "dev stdout": ("echo out >/dev/stdout; cat /dev/stdin <(echo fd)", "out\nfd"),
    "broken pipe": ("yes 2>&1 | head -n 1", "y"),
    "own server": (f"python3 -c '{SERVER}'", "{200}"),
    "trusted roots": (
        "ls /etc/ssl/certs/ca-certificates.crt",
        "/etc/ssl/certs/ca-certificates.crt",
    ),
    "address space": ("ulimit -v", "unlimited"),
}


@pytest.mark.parametrize(("script", "expected"), WORK.values(), ids=WORK)
def test_it_just_works(any_node, script, expected):
    assert any_node.out(script) == expected
