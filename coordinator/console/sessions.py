"""Who is signed in. Sessions live in memory, so a restart signs everybody out."""

import secrets
import time
from dataclasses import dataclass, field

from coordinator.access.tokens import digest

LIFETIME_SECONDS = 12 * 3600
_MOST_OF_A_TOKEN = 50


@dataclass
class Session:
    token: bytes  # its digest, which each visit looks up again so that revoking acts at once
    ends: float
    secret: str = field(default_factory=secrets.token_urlsafe, repr=False)
    form_proof: str = field(default_factory=secrets.token_urlsafe, repr=False)
    news: str = ""  # for the next page to show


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
