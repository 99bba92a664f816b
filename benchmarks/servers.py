"""The origin, and the proxies to compare with. ./dev bench unpacks them and sets PATH."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
from pathlib import Path

from benchmarks.nodes import running
from tests.rigs.pki import Pki

ORIGIN_PORT, SQUID_PORT, MITM_PORT = 8443, 3128, 8080
SECRET = "sk-bench-0123456789abcdefghijklmnopqrstuv"
LARGE = 256_000_000
_MODEL_REPLY = json.dumps({"output": "x" * 1000, "usage": {"input_tokens": 9, "output_tokens": 1}})


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def nginx(directory):
    """Serves /small and /large. Under /keyed/ it serves them only for the real secret.

    It also answers as a model does.
    """
    pki = Pki(directory, ["api.test", "localhost"])
    (directory / "small").write_text("x" * 1000)
    (directory / "large").write_bytes(os.urandom(LARGE))
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    (config := directory / "nginx.conf").write_text(f"""
        daemon off; master_process off; user root; pid {directory}/nginx.pid; events {{}}
        http {{
          access_log off; keepalive_requests 1000000;
          {" ".join(f"{kind}_temp_path {directory}/temp;" for kind in kinds)}
          server {{
            listen 127.0.0.1:{ORIGIN_PORT} ssl; root {directory}; ssl_protocols TLSv1.3;
            ssl_certificate {pki.certificate}; ssl_certificate_key {pki.key};
            location = /keyed/v1/responses {{ return 200 '{_MODEL_REPLY}'; }}
            location /keyed/ {{
              if ($http_authorization != "Bearer {SECRET}") {{ return 401; }}
              alias {directory}/;
            }}
          }}
        }}""")
    with running(["nginx", "-e", "stderr", "-c", config], lambda: _listens(ORIGIN_PORT)):
        yield pki.ca


@contextlib.contextmanager
def squid(directory):
    """With one rule, no cache, and its access log."""
    directory.chmod(0o711)
    (home := directory / "squid").mkdir()
    shutil.chown(home, "proxy")
    shutil.copytree(Path(shutil.which("squid")).parents[1] / "share/squid", home / "share", True)
    (home / "hosts").write_text("127.0.0.1 localhost\n")
    (home / "squid.conf").write_text(f"""
        http_port 127.0.0.1:{SQUID_PORT}
        acl allowed dstdomain localhost
        http_access allow allowed
        cache deny all
        access_log stdio:{home}/access.log
        cache_log {home}/cache.log
        hosts_file {home}/hosts
        mime_table {home}/share/mime.conf
        icon_directory {home}/share/icons
        error_directory {home}
        dns_nameservers 127.0.0.1
        unlinkd_program /bin/true
        logfile_daemon /bin/true
        pinger_enable off
        pid_filename none
        shutdown_lifetime 0 seconds
        visible_hostname squid.test
    """)
    command = ["squid", "-N", "-n", f"bench{os.getpid()}", "-f", home / "squid.conf"]
    with running(command, lambda: _listens(SQUID_PORT), stderr=subprocess.DEVNULL) as process:
        yield process


def mitmdump(directory, ca):
    """It sets the credential, streams large bodies, and prints nothing."""
    settings = {
        "confdir": directory,
        "ssl_verify_upstream_trusted_ca": ca,
        "stream_large_bodies": "64k",
        "modify_headers": f"/~q/Authorization/Bearer {SECRET}",
    }
    command = ["mitmdump", "--quiet", "--listen-host=127.0.0.1", f"--listen-port={MITM_PORT}"]
    command += [f"--set={name}={value}" for name, value in settings.items()]
    return running(command, lambda: _listens(MITM_PORT))
