"""The real proxy process, with the test in the place of both the supervisor and the sandbox."""

import contextlib
import os
import socket
import ssl
import subprocess
import sys
import threading

import dnslib

from nodeagent.ipc import proxy as messages
from nodeagent.launcher import capture
from nodeagent.linux import channel, syscalls
from nodeagent.model.listeners import CAPTURE_PORT, PROXY_PORT, RESOLVER
from nodeagent.supervisor.egress.trust import new_authority
from tests.policy.test_egress import layer
from tests.rigs.network import fresh_network
from tests.rigs.nodes import PATIENCE


class StandaloneProxy:
    """Serves one sandbox, which is only a network namespace with the usual redirect."""

    def __init__(self, configure, rules, credentials, secret, before=()):
        self.denials = []
        self.secret_requests = 0
        self._secret = secret
        self._open = contextlib.ExitStack()
        self._supervisor, theirs = channel.socket_pair()
        with theirs:
            command = [*before, sys.executable, "-m", "nodeagent.proxy"]
            self._process = subprocess.Popen(command, stdin=theirs, stderr=subprocess.PIPE)
        with fresh_network():
            capture.redirect_everything()
            self._network = os.open("/proc/thread-self/ns/net", os.O_RDONLY)
            listeners = [socket.create_server(("127.0.0.1", p)) for p in (PROXY_PORT, CAPTURE_PORT)]
        self._authority = new_authority("test")
        sandbox = messages.AddSandbox("test", (layer(rules),), self._authority, credentials)
        channel.send(self._supervisor, configure)
        channel.send(self._supervisor, sandbox, [each.fileno() for each in listeners])
        for listener in listeners:
            listener.close()
        self._reader = threading.Thread(target=self._read_messages, daemon=True)
        self._reader.start()

    def close(self):
        self._open.close()
        self._supervisor.shutdown(socket.SHUT_WR)
        log = self._process.communicate(timeout=PATIENCE)[1]
        self._reader.join()
        self._supervisor.close()
        os.close(self._network)
        assert (self._process.returncode, log) == (0, b"")

    def connect(self, address=("127.0.0.1", PROXY_PORT)):
        """Connects from inside the sandbox, by default to the HTTP proxy port."""
        home = os.open("/proc/thread-self/ns/net", os.O_RDONLY)
        syscalls.setns(self._network, syscalls.CLONE_NEWNET)
        try:
            return self._open.enter_context(socket.create_connection(address, PATIENCE))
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
                if isinstance(message, messages.SecretRequest):
                    self.secret_requests += 1
                    value = messages.SecretValue(message.serial, self._secret, stamps=())
                    channel.send(self._supervisor, value)
                else:
                    self.denials += [each.reason for each in message.verdicts if not each.allowed]
