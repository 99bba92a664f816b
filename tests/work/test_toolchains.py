"""Debian's toolchains give in a sandbox what they give to an ordinary user outside one."""

import subprocess
from pathlib import Path

import pytest

from tests.rigs.needs import cannot_run, need_program
from tests.rigs.nodes import Node

UNPACKED = Path(".cache/unpacked/usr").resolve()
POM = """<project>
  <modelVersion>4.0.0</modelVersion>
  <groupId>test</groupId><artifactId>answer</artifactId><version>1</version>
  <properties>
    <maven.compiler.source>17</maven.compiler.source>
    <maven.compiler.target>17</maven.compiler.target>
  </properties>
</project>"""
# A logger, a cipher and remote management each read a file of their own in /etc.
JAVA = """public class Answer {
    public static void main(String[] arguments) throws Exception {
        int handlers = java.util.logging.Logger.getLogger("").getHandlers().length;
        System.out.println(handlers + " " + javax.crypto.Cipher.getMaxAllowedKeyLength("AES"));
    }
}"""
WORK = {
    "mvn": f"""
        mkdir -p src/main/java; cp -rs /usr/share/maven-repo repo
        echo '{POM}' >pom.xml; echo '{JAVA}' >src/main/java/Answer.java
        jar=$(ls repo/org/apache/maven/plugins/maven-compiler-plugin/*/*.jar | head -n 1)
        version=$(basename ${{jar%/*}})
        export MAVEN_OPTS="-XX:TieredStopAtLevel=1 -Dmaven.repo.local=repo"
        mvn -B -o -q org.apache.maven.plugins:maven-compiler-plugin:$version:compile >&2
        java -Dcom.sun.management.jmxremote -cp target/classes Answer
    """,
    "make": """
        echo 'int main() { __builtin_puts("built"); }' | tee a.c >b.c
        make -s -j 2 a b; ./a; ./b
    """,
    "python3": """
        python3 -m venv --without-pip venv
        wheels=/usr/share/python-wheels; pip="venv/bin/python $(echo $wheels/pip-*.whl)/pip"
        $pip install -q --no-index --no-compile $wheels/setuptools-*.whl
        venv/bin/python -c 'import setuptools; print(setuptools.__version__)'
    """,
    "ssh-keygen": """
        ssh-keygen -q -t ed25519 -N '' -C mine -f key
        ssh-agent sh -c 'ssh-add -q key; ssh-add -l' | cut -d' ' -f3-
    """,
    "date": "date -d @0; cat /etc/debian_version",
}
POSTGRESQL = f"""
    PATH=$(echo {UNPACKED}/lib/postgresql/*/bin):$PATH
    initdb --no-sync --auth trust data >&2; pg_ctl --silent -D data -l log start || cat log >&2
    psql -qAt postgres -c 'create table t as select generate_series(1, 9) n'
    psql -qAt -h localhost postgres -c 'select sum(n) from t' -c 'show unix_socket_directories'
    pg_ctl --silent -D data stop
"""
PASSWORD = "made-up-password"
MAY_HOLD_ONE = [
    *("maven/settings.xml", "maven/toolchains.xml", "mavenrc", "chromium.d/proxy"),
    *("java-17-openjdk/management/jmxremote.password", "java-17-openjdk/net.properties"),
    *("php/8.2/cli/php.ini", "R/Renviron.site", "R/Rprofile.site", "perl/CPAN/Config.pm"),
    *("postgresql/15/main/postgresql.conf", "postgresql-common/pg_service.conf", "gemrc"),
    *("pip.conf", "npmrc", "gitconfig", "environment", "wgetrc", "ssl/private/key"),
]


def outside(script, directory):
    """As nobody, in namespaces that only keep its servers and their ports from other tests."""
    prepare = "ip link set lo up; mount -t tmpfs tmpfs /run; mkdir /run/postgresql"
    as_nobody = 'exec unshare --map-user=65534 --map-group=65534 bash -ec "$0"'
    apart = ["unshare", "--net", "--ipc", "--pid", "--fork", "--mount-proc"]
    env = {"PATH": "/usr/sbin:/usr/bin", "HOME": str(directory), "LANG": "C.UTF-8"}
    command = [*apart, "sh", "-ec", f"{prepare}; {as_nobody}", script]
    return subprocess.check_output(command, cwd=directory, env=env, text=True).strip()


@pytest.fixture(scope="module")
def compare(root, nodes_by_backend):
    def on_both_backends(script, spec=None):
        expected = outside(script, root.directory())
        assert expected
        for backend in ("bubblewrap", "gvisor"):
            assert nodes_by_backend(backend).out(f"set -e; {script}", spec) == expected, backend
        return expected

    return on_both_backends


@pytest.mark.parametrize("program", WORK)
def test_it_gives_what_it_gives_outside(compare, program):
    need_program(program)
    compare(WORK[program])


def test_postgresql_starts_with_its_own_settings(compare):
    if not any(UNPACKED.glob("lib/postgresql/*/bin/psql")):
        cannot_run("PostgreSQL is not unpacked; use ./dev test work")
    said = compare(POSTGRESQL, {"mounts": [{"path": UNPACKED}]})
    assert said.split() == ["45", "/var/run/postgresql"]


def test_no_file_that_may_hold_a_password_is_shown(root):
    """The node has an /etc of its own, in which anyone may read a password in each such file."""
    need_program("mvn")
    layers = "lowerdir=/etc,upperdir=/run/etc/upper,workdir=/run/etc/work"
    plant = f"""
        mkdir -p /run/etc; mount -t tmpfs tmpfs /run/etc; mkdir /run/etc/upper /run/etc/work
        mount -t overlay -o {layers} overlay /etc
        for file in {" ".join(f"/etc/{name}" for name in MAY_HOLD_ONE)}; do
            mkdir -p "${{file%/*}}"; rm -f "$file"; echo {PASSWORD} >"$file"
        done
        exec "$@"
    """
    with Node(root, {}, before=["unshare", "--mount", "sh", "-ec", plant, "sh"]) as node:
        search = ["grep", "-rl", PASSWORD, f"/proc/{node.process.pid}/root/etc/"]
        assert len(subprocess.check_output(search).split()) == len(MAY_HOLD_ONE)
        for tier in ("standard", "untrusted"):
            script = f"grep -rhs {PASSWORD} /etc /var /usr/share/maven/conf/; mvn -B -v"
            said = node.out(script, {"tier": tier})
            assert (PASSWORD in said, "Apache Maven" in said) == (False, True)
