"""Tokens for the HTTP API and the console. Only their hashes are stored."""

import re
import secrets
from collections.abc import Sequence
from datetime import datetime
from typing import Literal

from msgspec import Struct

from coordinator.store.records import now
from edge_sdk.common.storage.database import Database, Records
from protocol.crypto.keys import sha256
from protocol.errors import InvalidInput, NotFound, WrongState

Role = Literal["viewer", "operator"]

MOST_TOKENS = 1000
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9@._-]{0,62}")
_PREFIX = "rescind_"  # so that a scanner for leaked secrets can know one
_KEY = "tokens"


class Token(Struct, frozen=True):
    name: str
    role: Role
    added: datetime
    groups: list[str] = []  # if it is confined to some


def may_act_as(held: str, needed: Role) -> bool:
    return held in (needed, "operator", "owner")


def digest(secret: str) -> bytes:
    """A token is 256 random bits, so a slow hash would add nothing."""
    return sha256(secret.encode(errors="replace"))


class Tokens:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._records = Records(database, "meta", dict[bytes, Token])

    def add(self, name: str, role: Role, groups: Sequence[str] = ()) -> str:
        """The secret, which nothing can give again."""
        if not _NAME.fullmatch(name):
            raise InvalidInput(
                f"{name!r} cannot name a token; use up to 63 letters, digits, '@', '.', '-' and '_'"
            )
        secret = _PREFIX + secrets.token_urlsafe(32)
        with self._database.transaction():
            tokens = self._by_digest()
            if any(token.name == name for token in tokens.values()):
                raise WrongState(
                    f"there is a token {name} already; `rescind token revoke` it first"
                )
            if len(tokens) >= MOST_TOKENS:
                raise InvalidInput(f"a fleet has at most {MOST_TOKENS:,} tokens; revoke some")
            self._records[_KEY] = tokens | {digest(secret): Token(name, role, now(), list(groups))}
        return secret

    def revoke(self, name: str) -> None:
        with self._database.transaction():
            tokens = self._by_digest()
            kept = {key: token for key, token in tokens.items() if token.name != name}
            if kept == tokens:
                raise NotFound(f"there is no token {name!r}; `rescind token list` shows them")
            self._records[_KEY] = kept

    def find(self, hashed: bytes) -> Token | None:
        return self._by_digest().get(hashed)

    def values(self) -> list[Token]:
        return sorted(self._by_digest().values(), key=lambda token: token.name)

    def fingerprints(self) -> set[str]:
        return set(map(_fingerprint, self._by_digest()))

    def keep_only(self, fingerprints: set[str]) -> list[str]:
        """Returns the names of the others."""
        tokens = self._by_digest()
        kept = {key: token for key, token in tokens.items() if _fingerprint(key) in fingerprints}
        self._records[_KEY] = kept
        return sorted(token.name for key, token in tokens.items() if key not in kept)

    def _by_digest(self) -> dict[bytes, Token]:
        return self._records.get(_KEY) or {}


def _fingerprint(hashed: bytes) -> str:
    return sha256(hashed).hex()[:16]
