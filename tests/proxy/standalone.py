"""The real proxy process, with the test in the place of both the supervisor and the sandbox."""

import contextlib
import itertools
import os
import socket
import ssl
import subprocess
import sys
import threading

import dnslib
import psutil

from nodeagent.ipc import proxy as messages
from nodeagent.ipc.secrets import SecretRequest, SecretValue
from nodeagent.launcher import capture, network
from nodeagent.linux import channel, syscalls
from nodeagent.model.listeners import PROXY_PORT, RESOLVER
from nodeagent.supervisor.egress.trust import new_authority
from tests.policy.test_egress import layer
from tests.rigs.network import fresh_network
from tests.rigs.nodes import PATIENCE, eventually


class StandaloneProxy:
    """Serves the sandbox "test", and any that are added. Each is only a network namespace."""

    def __init__(self, configure, rules, credentials, secret, before=()):
        self.denials = []
        self.secret_requests = 0
        self.answered = []
        """The serial numbers of the answers, in the order in which they came."""
        self._serials = itertools.count(1)
        self._networks = {}
        self._secret = secret
        self._open = contextlib.ExitStack()
        self._supervisor, theirs = channel.socket_pair()
        with theirs:
            command = [*before, sys.executable, "-m", "nodeagent.proxy"]
            self._process = subprocess.Popen(command, stdin=theirs, stderr=subprocess.PIPE)
        self.process = psutil.Process(self._process.pid)
        self._authority = new_authority("test")
        self.send(configure)
        self.add("test", (layer(rules),), credentials)
        self._reader = threading.Thread(target=self._read_messages, daemon=True)
        self._reader.start()

    def add(self, name, layers, credentials=None):
        with fresh_network():
            families = capture.redirect_everything()
            self._networks[name] = os.open("/proc/thread-self/ns/net", os.O_RDONLY)
            listeners = network.listen_on_port(has_ipv6=socket.AF_INET6 in families)
        sandbox = messages.AddSandbox(name, layers, self._authority, credentials or {})
        self.send(sandbox, [each.fileno() for each in listeners])
        for listener in listeners:
            listener.close()

    def send(self, message, fds=()):
        channel.send(self._supervisor, message, fds)

    def ask(self, sandbox=None):
        """Asks for a sandbox's traffic or, with none, to close all. Returns the serial number."""
        n = next(self._serials)
        self.send(messages.TrafficRequest(sandbox, n, False) if sandbox else messages.CloseAll(n))
        return n

    def wait_for(self, serial):
        eventually(lambda: serial in self.answered)

    def close(self):
        self._open.close()
        self._supervisor.shutdown(socket.SHUT_WR)
        log = self._process.communicate(timeout=PATIENCE)[1]
        self._reader.join()
        self._supervisor.close()
        channel.close_all([*self._networks.values()])
        assert (self._process.returncode, log) == (0, b"")

    def connect(self, address=("127.0.0.1", PROXY_PORT), sandbox="test"):
        """Connects from inside the sandbox, by default to the HTTP proxy port."""
        with self.network(sandbox):
            return self._open.enter_context(socket.create_connection(address, PATIENCE))

    @contextlib.contextmanager
    def network(self, sandbox="test"):
        home = os.open("/proc/thread-self/ns/net", os.O_RDONLY)
        syscalls.setns(self._networks[sandbox], syscalls.CLONE_NEWNET)
        try:
            yield
        finally:
            syscalls.setns(home, syscalls.CLONE_NEWNET)
            os.close(home)

    def connect_directly(self, host, port):
        """Looks the host up and connects, as a program does that knows of no proxy."""
        query = dnslib.DNSRecord.question(host).pack()
        with self.connect((RESOLVER, 53)) as resolver, resolver.makefile("rb") as replies:
            resolver.sendall(len(query).to_bytes(2) + query)
            reply = dnslib.DNSRecord.parse(replies.read(int.from_bytes(replies.read(2))))
        return self.connect((str(reply.a.rdata), port))

    def tls_context(self, protocol="http/1.1"):
        """Returns a client's context that trusts only the sandbox's CA."""
        context = ssl.create_default_context(cadata=self._authority.certificate)
        context.set_alpn_protocols([protocol])
        return context

    def _read_messages(self):
        receiver = channel.Receiver(messages.FromProxy)
        with contextlib.suppress(EOFError, BrokenPipeError):
            while True:
                message, _ = receiver.receive(self._supervisor)
                if isinstance(message, SecretRequest):
                    self.secret_requests += 1
                    value = SecretValue(message.serial, self._secret, stamps=())
                    channel.send(self._supervisor, value)
                else:
                    self.denials += [each.reason for each in message.verdicts if not each.allowed]
                    self.answered += [message.serial] if message.serial else []
