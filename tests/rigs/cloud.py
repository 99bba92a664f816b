"""An OAuth server, and a stand-in for AWS that checks signatures with no code of AWS's."""

import base64
import hashlib
import hmac
import json
import re
import secrets
import threading
import time
import zlib
from urllib.parse import parse_qsl, quote, unquote_plus, unquote_to_bytes

from tests.rigs.origins import WebOrigin


class TokenServer(WebOrigin):
    """`/token/NAME` issues tokens, and `/api` takes only those that have not expired."""

    CLIENT_ID, CLIENT_SECRET = "node:1", "client secret+&0123456789"

    def __init__(self, tls, host="127.0.0.1"):
        super().__init__(host, tls=tls)
        self.client_secret = self.CLIENT_SECRET
        self.lives = {}
        """By NAME. The default is an hour."""
        self.instead = {}
        """By NAME, a function that answers in its place."""
        self.asked = {}
        self.issued = {}
        self.refused = []
        self._ends = {}
        self.routes |= {"/token/": self._issue, "/api": self._serve}

    def _issue(self, call):
        name, form = call.path.split("/")[2], dict(parse_qsl(b"".join(call.body()).decode()))
        self.asked.setdefault(name, []).append(form)
        if name in self.instead:
            return self.instead[name](call)
        login = [form.get("client_id"), form.get("client_secret")]
        if (header := call.headers.get("Authorization", "")).startswith("Basic "):
            login = [*map(unquote_plus, base64.b64decode(header[6:]).decode().split(":"))]
        if login != [self.CLIENT_ID, self.client_secret]:
            said = {"error": "invalid_client", "error_description": f"who is {login}?"}
            return call.reply(json.dumps(said).encode(), status=401)
        token, life = f"minted-{secrets.token_hex(12)}", self.lives.get(name, 3600)
        self._ends[token] = time.monotonic() + life
        self.issued.setdefault(name, []).append(token)
        return call.reply(json.dumps({"access_token": token, "expires_in": life}).encode())

    def is_valid(self, token):
        return time.monotonic() < self._ends.get(token, 0)

    def _serve(self, call):
        token = call.headers.get("Authorization", "").removeprefix("Bearer ")
        if not (is_valid := self.is_valid(token)):
            self.refused.append(token)
        call.reply(f"you sent {token}\n".encode(), status=200 if is_valid else 401)


class AwsServer(WebOrigin):
    """It follows AWS's description of Signature Version 4, and stores what S3 would."""

    def __init__(self, tls, keys):
        """`keys` has the secret key and the session token, by key id."""
        super().__init__(tls=tls)
        self.keys = keys
        self.accepted, self.rejected = [], []
        self.objects, self._parts = {}, {}
        self._lock = threading.Lock()
        self.routes["/"] = self._answer

    def _answer(self, call):
        body, target = b"".join(call.body()), call.requestline.split(" ")[1]
        path, _, query = target.partition("?")
        problem, canonical, seen = self._check(call, path, query, body)
        if problem:
            self.rejected.append(problem)
            # As S3 does, it repeats what it signed, as text and as hex.
            said = f"{canonical} {canonical.encode().hex(' ')} {call.headers['Authorization']}"
            error = (
                f"<Error><Code>{problem}</Code><Message>{said.replace('&', '')}</Message></Error>"
            )
            return call.reply(error.encode(), status=403)
        self.accepted.append(seen | {"path": path, "body": body[:200]})
        if seen["service"] != "s3":
            return call.reply(b"{}", {"Content-Type": "application/json"})
        return self._as_s3(call, unquote_to_bytes(path).decode(), query, body)

    def _check(self, call, path, query, body):
        form = r"AWS4-HMAC-SHA256 Credential=(\w+)/(\S+), SignedHeaders=(\S+), Signature=(\w+)"
        if not (said := re.fullmatch(form, call.headers.get("Authorization", ""))):
            return "NoSignature", "", {}
        key_id, scope, names = said[1], said[2], said[3].split(";")
        if key_id not in self.keys:
            return "InvalidAccessKeyId", "", {}
        (secret_key, token), (_, region, service, _) = self.keys[key_id], scope.split("/")
        actual = hashlib.sha256(body).hexdigest()
        payload = call.headers.get("X-Amz-Content-Sha256", "" if service == "s3" else actual)
        pairs = (each.partition("=")[::2] for each in query.split("&") if each)
        pairs = sorted([quote(unquote_plus(text), safe="") for text in pair] for pair in pairs)
        values = (",".join(" ".join(v.split()) for v in call.headers.get_all(n, [])) for n in names)
        canonical = "\n".join(
            [
                call.command,
                quote(unquote_to_bytes(path) if service == "s3" else path),
                "&".join(map("=".join, pairs)),
                *map(":".join, zip(names, values, strict=True)),
                "",
                said[3],
                payload,
            ]
        )
        digest = hashlib.sha256(canonical.encode()).hexdigest()
        key = f"AWS4{secret_key}".encode()
        for text in (
            *scope.split("/"),
            f"AWS4-HMAC-SHA256\n{call.headers['X-Amz-Date']}\n{scope}\n{digest}",
        ):
            key = hmac.digest(key, text.encode(), "sha256")
        sent = {name.lower() for name in call.headers}
        faults = {
            "SignatureDoesNotMatch": key.hex() != said[4] or "mismatch" in path,
            "UnsignedHeader": {"host", *(n for n in sent if n.startswith("x-amz-"))} - {*names},
            "InvalidToken": call.headers.get_all("X-Amz-Security-Token") != (token and [token]),
            "WrongPayload": payload != actual and not (service == "s3" and "UNSIGNED" in payload),
        }
        seen = {"key_id": key_id, "region": region, "service": service, "payload": payload}
        return next((name for name, is_so in faults.items() if is_so), ""), canonical, seen

    def _as_s3(self, call, name, query, body):
        asked, headers = dict(parse_qsl(query, keep_blank_values=True)), {"ETag": '"tag"'}
        if "TRAILER" in call.headers["X-Amz-Content-Sha256"]:
            body = _without_aws_chunks(body)
        if "uploads" in asked:
            return call.reply(b"<Result><UploadId>a+b/c=</UploadId></Result>")
        if "partNumber" in asked:
            with self._lock:
                self._parts.setdefault(name, {})[int(asked["partNumber"])] = body
        elif "uploadId" in asked:
            self.objects[name] = b"".join(part for _, part in sorted(self._parts.pop(name).items()))
            return call.reply(b"<Result><ETag>tag</ETag></Result>")
        elif call.command == "PUT":
            self.objects[name] = body
        elif "list-type" in asked:
            return call.reply(b"<ListBucketResult></ListBucketResult>")
        else:
            headers |= {"Content-Encoding": "gzip"} if name.endswith(".gz") else {}
            return call.reply(self.objects[name], headers)
        return call.reply(b"", headers)


def _without_aws_chunks(framed):
    data, position = b"", 0
    while size := int(framed[position : (end := framed.index(b"\r\n", position))], 16):
        data, position = data + framed[end + 2 : end + 2 + size], end + 4 + size
    checksum = base64.b64encode(zlib.crc32(data).to_bytes(4))
    assert framed[end:].split() == [b"x-amz-checksum-crc32:" + checksum]
    return data
