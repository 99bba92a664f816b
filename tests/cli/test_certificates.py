import subprocess
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "daemonset/make-certificates"


def test_a_callers_certificate_leaves_the_nodes_alone_unless_that_must_change(tmp_path):
    def make(*caller):
        subprocess.run([SCRIPT, tmp_path, *caller], check=True)
        for each in ("node/tls.crt", f"{caller[0] if caller else 'control-plane'}.crt"):
            verify = ["openssl", "verify", "-CAfile", tmp_path / "node/ca.crt", tmp_path / each]
            subprocess.run(verify, check=True, capture_output=True)
        return [(tmp_path / "node" / each).read_bytes() for each in ("tls.crt", "tls.key")]

    first = make("ci")
    assert make("scheduler") == make("ci") == first
    assert (renewed := make()) != first
    (tmp_path / "ca.crt").unlink()
    assert make("ci") != renewed
