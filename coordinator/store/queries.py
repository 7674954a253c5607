"""Questions that only the serving process can put to devices. None of them changes the model.

A query is stored from the operator's asking until its answer is fetched.
"""

import secrets

from msgspec import Struct, field

from edge_sdk.common.storage.database import Database, Records
from protocol.model.manifest import Description
from protocol.receipts.selector import Found, Selector
from protocol.wire.steps import Cell

SCHEMA = "CREATE TABLE errands (key PRIMARY KEY, record BLOB)"


class _Query(Struct, tag=True, kw_only=True):
    token: str = field(default_factory=lambda: secrets.token_hex(16))
    is_done: bool = False


class Evaluation(_Query):
    """Its scores are kept with all others."""


class Trial(_Query):
    """A removal that is only tried."""

    devices: list[str]
    plan: list[str]
    label: int | None = None  # of a class, in place of the devices
    order: Selector | None = None  # or of an erasure, at the devices or else everywhere
    method: str = ""  # that made the model
    failure: str = ""
    model: Description | None = None
    parts: list[bytes] = []
    scores: dict[str, list[Cell]] = {}


class Count(_Query):
    """What an erasure would find."""

    selector: Selector
    devices: list[str]
    found: dict[str, Found] = {}  # by those that answered


class Calibration(_Query):
    """The threshold with which the model in service keeps a budget on the sites' rows."""

    percent: float
    weights: str = ""  # their digest
    rows: int = 0
    threshold: float | None = None


class Probe(_Query):
    """Whether the largest packets reach some device that is online, and come back."""

    passes: bool | None = None  # None if nobody was there to ask


Query = Evaluation | Trial | Count | Calibration | Probe


class Queries(Records[Query]):
    def __init__(self, database: Database) -> None:
        super().__init__(database, "errands", Query)  # type: ignore[arg-type]

    def ask(self, query: Query) -> None:
        self[query.token] = query

    def next(self) -> Query | None:
        return next((query for query in self.as_written() if not query.is_done), None)

    def answer(self, query: Query) -> None:
        """Unless the asker has given up."""
        query.is_done = True
        with self._database.transaction():
            if self.get(query.token):
                self[query.token] = query

    def drop_answers(self) -> None:
        """A tried model holds the fleet's data, so none outlasts the next release."""
        for query in self.values():
            if query.is_done:
                del self[query.token]
