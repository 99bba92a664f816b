"""A CA for the tests' origins, made by openssl so that it owes nothing to the product."""

import ssl
import subprocess


class Pki:
    def __init__(self, directory, names):
        self.ca, self.certificate, self.key = (directory / n for n in ("ca.pem", "cert", "key"))
        new = ["openssl", "req", "-x509", "-nodes", "-days", "2", "-config", "/dev/null"]
        new += ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"]
        extensions = ["basicConstraints=critical,CA:TRUE", "keyUsage=critical,keyCertSign"]
        self._run(new, "/CN=Test CA", extensions, directory / "ca.key", self.ca)
        new += ["-CA", self.ca, "-CAkey", directory / "ca.key"]
        extensions = ["subjectAltName=" + ",".join(f"DNS:{name}" for name in names)]
        self._run(new, "/CN=origin", extensions, self.key, self.certificate)

    def _run(self, command, subject, extensions, key, certificate):
        extensions += ["subjectKeyIdentifier=hash", "authorityKeyIdentifier=keyid"]
        added = [word for extension in extensions for word in ("-addext", extension)]
        files = ["-subj", subject, "-keyout", key, "-out", certificate]
        subprocess.run([*command, *added, *files], check=True, capture_output=True)

    def server_context(self):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(self.certificate, self.key)
        context.set_alpn_protocols(["http/1.1"])
        return context
