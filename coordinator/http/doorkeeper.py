"""Who may come in, and how often. All of it runs on the event loop, so nothing needs a lock."""

import logging
import time
from collections.abc import Callable
from http import HTTPStatus

from coordinator.access.tokens import Role, Token, Tokens, digest
from coordinator.http.refusals import Refused

MOST_WRONG_TOKENS = 10  # different ones, from one address in a minute
CALLS_A_SECOND, MOST_CALLS_AT_ONCE = 20, 200  # of one token
_MINUTE = 60
_MOST_ADDRESSES = 10_000

log = logging.getLogger("rescind.http")


class Doorkeeper:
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
        if not token.may_act_as(role):
            raise Refused(
                HTTPStatus.FORBIDDEN, f"{token.name} is a {token.role}, and this takes an {role}"
            )
