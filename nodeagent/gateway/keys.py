"""The API keys, which are read from files, and the tokens that are derived from them."""

import hashlib
import hmac
import logging
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from nodeagent.gateway.config import KeyEntry
from nodeagent.model.decode import load
from nodeagent.model.errors import InvalidInputError
from nodeagent.model.spec import Spec

_log = logging.getLogger(__name__)

_MAX_KEY = 1024
_MAX_FILE = 64 * 1024
_SHORT_KEY = 20
_REREAD_SECONDS = 1


@dataclass(frozen=True)
class Key:
    """A key acts as one agent, within one spec. It holds only a digest of the key's text."""

    agent: str
    spec: Spec
    digest: bytes = field(repr=False)

    def token(self, purpose: str, sandbox_id: str) -> str:
        """Whoever has the key can compute this for any id, so it does not prove who owns one."""
        return hmac.new(self.digest, _encoded(f"{purpose}:{sandbox_id}"), "sha256").hexdigest()


class Keyring:
    """The keyring follows the keys' files, so that a key is changed or revoked with no restart."""

    def __init__(self, entries: Sequence[KeyEntry]) -> None:
        self._entries = entries
        self._specs = [load(Spec, each.spec) if each.spec else Spec() for each in entries]
        self._keys, problems = self._read(warns=True)
        if problems:
            raise problems[0]
        self._reported: set[str] = set()
        self._read_at = time.monotonic()

    def current(self) -> list[Key]:
        if time.monotonic() - self._read_at > _REREAD_SECONDS:
            self._keys, problems = self._read(warns=False)
            self._read_at = time.monotonic()
            for problem in {*map(str, problems)} - self._reported:
                _log.warning("a key is refused until its file is mended: %s", problem)
            self._reported = {*map(str, problems)}
        return self._keys

    def find(self, presented: str) -> Key | None:
        """Compares with every key in constant time, so that timing tells nothing about any."""
        digest = _digest(presented)
        return _only([key for key in self.current() if hmac.compare_digest(key.digest, digest)])

    def find_by_token(self, purpose: str, sandbox_id: str, presented: str) -> Key | None:
        """Returns the key whose token this is. The caller must still check the sandbox's agent."""

        def matches(key: Key) -> bool:
            return hmac.compare_digest(key.token(purpose, sandbox_id).encode(), _encoded(presented))

        return _only([*filter(matches, self.current())])

    def _read(self, *, warns: bool) -> tuple[list[Key], list[InvalidInputError]]:
        problems: list[InvalidInputError] = []
        by_digest: dict[bytes, list[Key]] = {}
        for index, (entry, spec) in enumerate(zip(self._entries, self._specs, strict=True)):
            try:
                text = _read_key(entry.file)
                same = by_digest.setdefault(digest := _digest(text), [])
                same.append(Key(entry.agent, spec, digest))
                if len(same) > 1:
                    raise InvalidInputError(f"holds the key of {same[0].agent}; make another")
            except InvalidInputError as error:
                error.field = f"keys[{index}].file"
                problems.append(error)
                continue
            if warns and len(text) < _SHORT_KEY:
                _log.warning("the key in %s is short enough to be guessed", entry.file)
        return [same[0] for same in by_digest.values() if len(same) == 1], problems


def _read_key(path: str) -> str:
    try:
        with open(path, encoding="utf-8-sig") as file:
            text = file.read(_MAX_FILE).strip()
    except OSError as error:
        raise InvalidInputError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InvalidInputError(f"{path} is not UTF-8; save it as UTF-8") from None
    if not text:
        raise InvalidInputError(f"{path} is empty; write a key into it")
    if not re.fullmatch(f"[!-~]{{1,{_MAX_KEY}}}", text):
        problem = f"{path} must hold only the key: up to {_MAX_KEY:,} ASCII characters, no spaces"
        raise InvalidInputError(problem)
    return text


def _only(keys: list[Key]) -> Key | None:
    return keys[0] if keys else None


def _encoded(text: str) -> bytes:
    return text.encode(errors="backslashreplace")


def _digest(text: str) -> bytes:
    return hashlib.sha256(_encoded(text)).digest()
