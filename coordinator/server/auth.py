"""Who may come in, how often, and who is signed in.

All of it runs on the event loop, so nothing needs a lock. Sessions live in memory, so a restart
signs everybody out.
"""

import asyncio
import logging
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import NamedTuple

from coordinator.operations.refusals import Refused, require_role
from coordinator.store.tokens import Role, Token, Tokens, digest

MOST_WRONG_TOKENS = 10  # different ones, from one address in a minute
CALLS_A_SECOND, MOST_CALLS_AT_ONCE = 20, 200  # of one token
_MINUTE = 60
_MOST_ADDRESSES = 10_000

log = logging.getLogger("rescind.http")
LIFETIME_SECONDS = 12 * 3600
_MOST_OF_A_TOKEN = 50
KEPT_MINUTES = 30
_MOST_KEPT = 16 * 2**20  # bytes, for one session


class Authenticator:
    def __init__(self, tokens: Tokens, clock: Callable[[], float] = time.monotonic) -> None:
        self.tokens, self._clock = tokens, clock
        self._proven: set[bytes] = set()
        self._wrong: dict[str, set[bytes]] = {}
        self._minute_ends = 0.0
        self._paid_until: dict[str, float] = {}

    def identify(self, secret: str, address: str) -> Token:
        """Guessing shuts an address out, but not the tokens that have worked: they may share it."""
        if not secret:
            raise Refused(HTTPStatus.UNAUTHORIZED, "give a token; `rescind token add` makes one")
        if (moment := self._clock()) >= self._minute_ends or len(self._wrong) > _MOST_ADDRESSES:
            self._wrong, self._minute_ends = {}, moment + _MINUTE
        hashed, wrong = digest(secret), self._wrong.get(address, set())
        if len(wrong) >= MOST_WRONG_TOKENS and hashed not in self._proven:
            raise Refused(
                HTTPStatus.TOO_MANY_REQUESTS,
                "too many wrong tokens came from this address; wait for a minute",
                _MINUTE,
            )
        if token := self.tokens.find(hashed):
            self._proven.add(hashed)
            return token
        if hashed not in wrong:
            log.warning("a wrong token came from %s", address)
        self._wrong[address] = wrong | {hashed}
        raise Refused(
            HTTPStatus.UNAUTHORIZED, "the token is wrong or revoked; `rescind token add` makes one"
        )

    def admit(self, token: Token, role: Role) -> None:
        moment = self._clock()
        paid_until = max(moment, self._paid_until.get(token.name, 0)) + 1 / CALLS_A_SECOND
        if paid_until > moment + MOST_CALLS_AT_ONCE / CALLS_A_SECOND:
            raise Refused(
                HTTPStatus.TOO_MANY_REQUESTS,
                f"a token may make {CALLS_A_SECOND} calls a second; slow down",
                1,
            )
        self._paid_until[token.name] = paid_until
        require_role(token.name, token.role, role)


class KeptPage(NamedTuple):
    status: int
    body: bytes


@dataclass
class Session:
    token: bytes  # its digest, which each request looks up again so that revoking acts at once
    ends: float
    secret: str = field(default_factory=secrets.token_urlsafe, repr=False)
    form_proof: str = field(default_factory=secrets.token_urlsafe, repr=False)
    news: str = ""  # for the next page to show
    pages: dict[str, KeptPage] = field(default_factory=dict, repr=False)  # answers to its forms

    def keep(self, status: int, body: bytes) -> str:
        """For reloading and the back button. The oldest make room."""
        name = secrets.token_hex(8)
        self.pages[name] = KeptPage(status, body)
        while len(self.pages) > 1 and sum(len(p.body) for p in self.pages.values()) > _MOST_KEPT:
            del self.pages[next(iter(self.pages))]
        asyncio.get_running_loop().call_later(60 * KEPT_MINUTES, self.pages.pop, name, None)
        return name


class Sessions:
    def __init__(self) -> None:
        self._open: dict[bytes, Session] = {}

    def begin(self, token: bytes) -> Session:
        moment = time.monotonic()
        same = [each for each in self._open.values() if each.token == token]
        ended = [each for each in self._open.values() if each.ends <= moment]
        for session in ended + same[: 1 - _MOST_OF_A_TOKEN]:
            self.end(session)
        session = Session(token, moment + LIFETIME_SECONDS)
        self._open[digest(session.secret)] = session
        return session

    def find(self, secret: str) -> Session | None:
        session = self._open.get(digest(secret))
        return session if session and session.ends > time.monotonic() else None

    def end(self, session: Session) -> None:
        self._open.pop(digest(session.secret), None)
        session.pages.clear()
