"""Reads an AWS key from a shared credentials file, or from the JSON of `credential_process`."""

import codecs
import configparser
import json
import re
from datetime import UTC, datetime

from nodeagent.ipc.secrets import SigningKey
from nodeagent.model.secret_sources import SigV4
from nodeagent.supervisor.egress.sources import values
from nodeagent.supervisor.egress.sources.failures import SourceError

_MAX_FILE = 1 << 20
_IN_A_PROFILE = ("aws_access_key_id", "aws_secret_access_key", "aws_session_token")
_IN_JSON = ("AccessKeyId", "SecretAccessKey", "SessionToken")
_WORD = re.compile(rf"[!-~]{{1,{values.MAX_BYTES}}}")


def read(settings: SigV4) -> SigningKey:
    """This blocks."""
    try:
        data = values.read_file(settings.credentials_file, _MAX_FILE + 1)
    except OSError as error:
        detail = f"{settings.credentials_file}: {error.strerror}"
        raise SourceError("its credentials file cannot be read", detail) from None
    try:
        return parse(data, settings)
    except SourceError as error:
        raise SourceError(error.kind, settings.credentials_file) from None


def parse(data: bytes, settings: SigV4) -> SigningKey:
    if len(data) > _MAX_FILE:
        raise _fault("is over the limit of 1Mi")
    # PowerShell's `>` writes UTF-16.
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = data.decode("utf-16" if is_wide else "utf-8-sig", "replace").strip()
    found = _from_json(text) if text.startswith("{") else _from_profiles(text, settings.profile)
    words = []
    for index, (name, written) in enumerate(found.items()):
        value = written.strip() if isinstance(written, str) else written
        if not value and index < 2:
            raise _fault(f"has no {name}")
        if value and not (isinstance(value, str) and _WORD.fullmatch(value)):
            raise _fault(f"has a space or an odd character in {name}")
        words.append(str(value or ""))
    return SigningKey(words[0], words[1], words[2], str(settings.region), str(settings.service))


def _from_json(text: str) -> dict[str, object]:
    try:
        found = json.loads(text)
        found = found.get("Credentials", found)  # As `aws sts assume-role` prints it.
        end = datetime.fromisoformat(found["Expiration"]) if found.get("Expiration") else None
    except (ValueError, TypeError, AttributeError, RecursionError):
        raise _fault("is not the JSON of credential_process") from None
    if end and end.replace(tzinfo=end.tzinfo or UTC) <= datetime.now(UTC):
        raise _fault("holds a key that has expired")
    return {name: found.get(name) for name in _IN_JSON}


def _from_profiles(text: str, wanted: str | None) -> dict[str, object]:
    parser = configparser.RawConfigParser(strict=False, inline_comment_prefixes=("#", ";"))
    try:
        parser.read_file(line.strip() for line in re.split("\r\n|\r|\n", text))
    except configparser.MissingSectionHeaderError:  # The parser's own words quote the line.
        raise _fault("does not begin with a profile, like [default]") from None
    except configparser.Error:
        raise _fault("has a line that is neither a [profile] nor a key = value") from None
    profiles = {
        name.strip().removeprefix("profile ").strip(): parser[name] for name in parser.sections()
    }
    if wanted is None and len(profiles) == 1:
        (wanted,) = profiles
    if (profile := profiles.get(wanted or "default")) is None:
        hint = "" if wanted or not profiles else "; choose one with sigv4.profile"
        raise _fault(f"has no profile {wanted or 'default'}{hint}")
    found = {name: profile.get(name, "") for name in _IN_A_PROFILE}
    found["aws_session_token"] = found["aws_session_token"] or profile.get("aws_security_token", "")
    return {name: value.strip("\"'") for name, value in found.items()}


def _fault(words: str) -> SourceError:
    return SourceError(f"its credentials file {words}")
