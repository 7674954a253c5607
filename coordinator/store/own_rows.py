"""The coordinator's own rows: `seed` shapes the base, and `validation` judges models.

`checks` are attacks that every release must still catch. They teach nothing and set no threshold.
"""

import hashlib
import secrets

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from coordinator.data.splitting import distinct
from edge_sdk.common.learning.training import Examples
from edge_sdk.common.storage.database import Database, Key, Records
from edge_sdk.common.storage.layout import packed
from protocol.arrays import Ints, Mask
from protocol.errors import WrongState
from protocol.model.encoder import Encoder, Flows

PARTS = ("seed", "validation")
CHECKS = "checks"
ALL_PARTS = (*PARTS, CHECKS)
DIGEST = 8  # bytes
NO_SEED_ROWS = "the coordinator has no seed row of a class that stays; `rescind data add` some"


def digests(flows: Flows, secret: bytes) -> list[bytes]:
    """Of the features. Keyed, so that a receipt may list them."""
    rows = (numbers + words for numbers, words in packed(flows))
    return [hashlib.blake2b(row, digest_size=DIGEST, key=secret).digest() for row in rows]


def split_digests(joined: bytes) -> set[bytes]:
    return {joined[start : start + DIGEST] for start in range(0, len(joined), DIGEST)}


class OwnRows(Struct, frozen=True):
    numbers: bytes
    words: list[list[str]]
    labels: list[int]
    copies: list[int]
    widths: tuple[int, int] = (0, 0)  # of numbers and words, which no rows would not tell

    @classmethod
    def of(cls, flows: Flows, class_names: list[str]) -> "OwnRows":
        flows, copies = distinct(flows)
        labels = np.array([class_names.index(label) for label in flows.labels], np.int64)
        return cls.counted(flows, labels, copies)

    @classmethod
    def counted(cls, flows: Flows, labels: Ints, copies: Ints) -> "OwnRows":
        numbers = flows.numbers.astype("<f4").tobytes()
        widths = flows.numbers.shape[1], flows.words.shape[1]
        return cls(numbers, flows.words.tolist(), labels.tolist(), copies.tolist(), widths)

    @property
    def flows(self) -> Flows:
        rows = len(self.labels)
        numbers, words = (-1, -1) if rows else self.widths
        return Flows(
            np.frombuffer(self.numbers, "<f4").reshape(rows, numbers),
            np.array(self.words, object).reshape(rows, words),
            np.full(rows, "", object),
        )

    def only(self, kept: Mask | slice) -> "OwnRows":
        labels, copies = np.array([self.labels, self.copies], np.int64)
        return self.counted(self.flows[kept], labels[kept], copies[kept])

    def without(self, classes: list[int]) -> "OwnRows":
        return self.only(~np.isin(self.labels, classes))

    def examples(self, encoder: Encoder) -> Examples:
        labels, copies = np.array([self.labels, self.copies], np.int64)
        return Examples(encoder.encode(self.flows), labels, copies)

    def required(self) -> "OwnRows":
        """Seed rows, for work that cannot do without."""
        if not self.labels:
            raise WrongState(NO_SEED_ROWS)
        return self


class OwnStore(Records[OwnRows]):
    """Every round needs them encoded, and another process may change them at any time."""

    def __init__(self, database: Database) -> None:
        super().__init__(database, "meta", OwnRows)
        self._marks = Records(database, "meta", int)
        self._encoded: dict[str, tuple[int | None, Encoder, Examples]] = {}

    def __getitem__(self, key: Key) -> OwnRows:
        if key == CHECKS and self.get(key) is None:
            return self["seed"].only(slice(0))
        rows = super().__getitem__(key)
        if rows.labels or any(rows.widths):
            return rows
        # Release 0.1.0 kept no widths, and could empty one part only.
        other = super().__getitem__(PARTS[key == PARTS[0]]).flows
        return replace(rows, widths=(other.numbers.shape[1], other.words.shape[1]))

    def __setitem__(self, key: Key, record: OwnRows) -> None:
        with self._database.transaction():
            super().__setitem__(key, record)
            self._marks["own stamp"] = secrets.randbits(63)

    @property
    def generation(self) -> int:
        """Removing rows starts a new one."""
        return self._marks.get("own generation") or 0

    def start_generation(self) -> None:
        self._marks["own generation"] = self.generation + 1

    def examples(self, part: str, encoder: Encoder) -> Examples:
        stamp, held = self._marks.get("own stamp"), self._encoded.get(part)
        if held is None or held[:2] != (stamp, encoder):
            held = self._encoded[part] = stamp, encoder, self[part].examples(encoder)
        return held[2]
