"""Who put what into the model: weights = base + one entry per device + house.

Amounts are 64-bit fixed point, so the equation is exact and no sum depends on its order.
"""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import msgspec
import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from coordinator.store.site_trees import OwnedTree
from edge_sdk.common.learning.training import MOST_IN_MEMORY
from edge_sdk.common.storage.database import Database, Records
from protocol.arrays import Floats, Ints
from protocol.crypto.keys import sha256
from protocol.errors import Damaged, Unmet
from protocol.model.encoder import Encoder
from protocol.model.ridge import FULL_WEIGHT, Head, weight_of
from protocol.model.statistics import PackedStatistics, Statistics
from protocol.receipts.inputs import SignedInput

SCHEMA = """
CREATE TABLE entries (book TEXT, owner TEXT, amount BLOB, PRIMARY KEY (book, owner));
CREATE TABLE sheets (key PRIMARY KEY, record BLOB);
CREATE TABLE earlier_sheets (key PRIMARY KEY, record BLOB)
"""
HOUSE = "house"
_TOTALS = "total statistics"
_UNIT = 2.0**-32
_LARGEST = 2.0**15  # still finite as float16
_MOST_IN_MEMORY = 2**24  # values among a draft's changes
_MOST_STORED_CELLS = 2**25  # well within what SQLite takes in one record


def to_fixed(values: Floats) -> Ints:
    if not (np.abs(values) < _LARGEST).all():
        raise Unmet("the weights diverged")
    units = np.divide(values, _UNIT, dtype=np.float64)
    return np.asarray(np.rint(units, out=units), np.int64)


def to_float(amount: Ints) -> Floats:
    return (amount * _UNIT).astype(np.float32)


def _pack(amount: Ints) -> bytes:
    return amount.astype("<i8", copy=False).tobytes()


def _unpack(data: bytes) -> Ints:
    return np.frombuffer(data, "<i8").astype(np.int64)


class Drift(Struct, frozen=True):
    """What the weights have been through since the base."""

    rounds: int = 0
    removals: int = 0  # of devices or rows, by an approximate method

    def plus(self, *, rounds: int = 0, removals: int = 0) -> "Drift":
        return Drift(self.rounds + rounds, self.removals + removals)


class Solved(Struct, frozen=True):
    """How a forest's weights came from the statistics."""

    head: Head
    classes: int
    excluded: list[int]
    paused: frozenset[str]


class Balance(Struct, frozen=True):
    """Weights, the encoder that they expect, and every source that shaped either."""

    amount: bytes
    encoder: Encoder
    lineage: frozenset[str]
    drift: Drift = msgspec.field(default=Drift(), name="wear")
    trees: list[OwnedTree | None] = []  # in the base of a forest that sites grew, place by place
    solved: Solved | None = None

    @property
    def weights(self) -> Floats:
        return to_float(_unpack(self.amount))

    @classmethod
    def of(cls, weights: Floats, encoder: Encoder, lineage: Iterable[str]) -> "Balance":
        return cls(_pack(to_fixed(weights)), encoder, frozenset(lineage))

    @classmethod
    def of_forest(cls, encoder: Encoder, classes: int, lineage: Iterable[str]) -> "Balance":
        """A base that is only trees, which `lineage` has shaped."""
        return cls.of(np.zeros(encoder.leaves * classes, np.float32), encoder, lineage)


class OwnerStatistics(Struct, frozen=True):
    """An owner's statistics for a forest, whose solution is all booked to the house."""

    owner: str
    source: str
    packed: PackedStatistics = msgspec.field(name="sheet")
    by_leaf: PackedStatistics | None = None  # their diagonal, which is quick to read
    # Which rows were counted, so that a recount can leave out those that came later:
    tally: int = 0  # a device's number for them
    own_rows: bytes | None = None  # a list of the coordinator's
    signed: SignedInput | None = None  # by the device, unless an earlier release stored them

    @classmethod
    def of(
        cls,
        owner: str,
        source: str,
        statistics: Statistics,
        leaves: int,
        *,
        tally: int = 0,
        own_rows: bytes | None = None,
        signed: SignedInput | None = None,
    ) -> "OwnerStatistics | None":
        """None, if no row was counted."""
        if not statistics.rows.any():
            return None
        by_leaf = statistics.diagonal(leaves).pack()
        return cls(owner, source, statistics.pack(), by_leaf, tally, own_rows, signed)

    @property
    def weight(self) -> int:
        rows = sum(self.packed.rows)
        return FULL_WEIGHT if self.owner == HOUSE else weight_of(rows, MOST_IN_MEMORY)

    @property
    def salt(self) -> bytes:
        """For the digest of the coordinator's own. It goes with any of those rows."""
        return sha256(self.own_rows or b"")[:16]

    def weighted(self) -> Statistics:
        return self.packed.unpack() * self.weight

    def diagonal(self, leaves: int) -> Statistics:
        return self.by_leaf.unpack() if self.by_leaf else self.packed.unpack().diagonal(leaves)


class InputInBrief(Struct, frozen=True, array_like=True, gc=False):
    key: bytes
    serial: int
    digest: bytes

    @classmethod
    def of(cls, signed: SignedInput) -> "InputInBrief":
        return cls(signed.key, signed.stated.serial, signed.digest)


class _Totals(Struct, frozen=True):
    """All owners' weighted statistics, so that a removal need not read every one of them."""

    rows: list[int]
    cells: bytes
    counts: bytes

    @classmethod
    def of(cls, totals: Statistics) -> "_Totals":
        return cls(totals.rows.tolist(), _pack(totals.cells), _pack(totals.counts))

    def unpack(self) -> Statistics:
        return Statistics(np.array(self.rows, np.int64), _unpack(self.cells), _unpack(self.counts))


class _Saved(Struct, frozen=True):
    job: str
    balance: Balance
    base: Balance | None
    commitments: list[str]
    statistics: dict[str, OwnerStatistics | None] = {}
    left_out: set[str] = set()


@dataclass(frozen=True)
class Moments:
    """Of a job's gradient rounds so far. They are never stored, so a crash starts them afresh."""

    rounds: int
    square: Floats  # the decayed mean of the fleet's squared gradient
    lag: Floats  # of the weights that devices get, behind those that are booked


@dataclass
class Draft:
    """Changes to the ledger that count only once it commits them."""

    total: Ints
    encoder: Encoder
    lineage: set[str]
    base: Balance | None = None  # if set, it replaces the base and every entry
    drift: Drift = field(default_factory=Drift)
    commitments: list[str] = field(default_factory=list)  # one for each round
    changes: dict[str, Ints] = field(default_factory=dict)
    statistics: dict[str, OwnerStatistics | None] = field(default_factory=dict)  # None: dropped
    totals: Statistics | None = None  # as of the last solving
    left_out: set[str] = field(default_factory=set)  # staying devices whose counts had to go
    notes: list[str] = field(default_factory=list)  # for the operator
    moments: Moments | None = None
    solved: Solved | None = None
    saved: bool = False
    job: str = ""  # under which it was saved

    @classmethod
    def from_base(cls, base: Balance) -> "Draft":
        return _draft(base, base)

    @property
    def weights(self) -> Floats:
        return to_float(self.total)

    def copy(self) -> "Draft":
        return dataclasses.replace(
            self,
            lineage=set(self.lineage),
            commitments=list(self.commitments),
            changes=dict(self.changes),
            statistics=dict(self.statistics),
            left_out=set(self.left_out),
            notes=list(self.notes),
        )

    def book(self, owner: str, delta: Floats, sources: Iterable[str] = ()) -> None:
        self.post(owner, to_fixed(delta))
        self.lineage.update(sources)

    def post(self, owner: str, amount: Ints) -> None:
        self.total = self.total + amount
        self.changes[owner] = self.changes.get(owner, 0) + amount

    def balance(self) -> Balance:
        lineage = frozenset(self.lineage)
        return Balance(_pack(self.total), self.encoder, lineage, self.drift, solved=self.solved)


class Drafting:
    """The ledger as algorithms see it: they work on drafts, and can commit none."""

    def __init__(self, database: Database) -> None:
        self.may_spill = True  # to the one saved draft, which a trial must leave alone
        self._database = database
        self._balances = Records(database, "meta", Balance)
        self._saved = Records(database, "meta", _Saved)
        self._statistics = Records(database, "sheets", OwnerStatistics)
        self._earlier_statistics = Records(database, "earlier_sheets", OwnerStatistics)
        self._totals = Records(database, "meta", _Totals)
        self._inputs = Records(database, "meta", dict[str, InputInBrief])

    @property
    def base(self) -> Balance:
        return self._balances["base"]

    @property
    def lineage(self) -> frozenset[str]:
        return self._balances["balance"].lineage

    @property
    def drift(self) -> Drift:
        return self._balances["balance"].drift

    def base_under(self, draft: Draft) -> Balance:
        """The draft's own, if it replaces the stored one."""
        return draft.base or self.base

    def owners(self, book: str = "live") -> list[str]:
        rows = self._database.execute("SELECT owner FROM entries WHERE book = ?", book)
        return [owner for (owner,) in rows]

    def latest_changes(self) -> Iterator[tuple[str, Floats, Floats]]:
        """Each entry before the last run, and what that added. Once the run can no longer be
        undone, all of an entry counts as added.
        """
        is_known = self._balances.get("earlier base") == self.base
        for owner in self.owners():
            entry = self._amount("live", owner)
            added = entry - self._amount("earlier", owner) * is_known
            yield owner, to_float(entry - added), to_float(added)

    def draft(self) -> Draft:
        return _draft(self._balances["balance"], None)

    def statistics(self, draft: Draft) -> dict[str, OwnerStatistics]:
        stored = {owned.owner: owned for owned in ([] if draft.base else self._statistics.values())}
        return {owner: owned for owner, owned in (stored | draft.statistics).items() if owned}

    def statistics_of(self, draft: Draft, owner: str) -> OwnerStatistics | None:
        is_known = draft.base or owner in draft.statistics
        return draft.statistics.get(owner) if is_known else self._statistics.get(owner)

    def inputs(self) -> dict[str, InputInBrief]:
        """By owner, so that a release need not read all statistics to list them."""
        return self._inputs.get("inputs") or {}

    def tallies_of(self, owner: str) -> list[int]:
        """That of the model in service, and that to which a rollback would return."""
        books = self._statistics, self._earlier_statistics
        return [owned.tally for book in books if (owned := book.get(owner))]

    def totals(self, draft: Draft, classes: int) -> Statistics:
        if draft.base or (stored := self._totals.get(_TOTALS)) is None:
            parts = (owned.weighted() for owned in self.statistics(draft).values())
            return Statistics.total(Statistics.nothing(classes), parts)
        changes = (
            owned.weighted() * sign
            for owner, new in draft.statistics.items()
            if new != (old := self._statistics.get(owner))
            for owned, sign in ((old, -1), (new, 1))
            if owned
        )
        return Statistics.total(stored.unpack(), changes)

    def take_out(self, draft: Draft, owner: str) -> Ints:
        """Remove an owner's whole entry from the draft, and return it."""
        entry = np.zeros_like(draft.total) + draft.changes.get(owner, 0)
        books = {"live": draft.base is None, "draft": draft.saved}
        for book in filter(books.get, books):
            entry += self._amount(book, owner)
        draft.post(owner, -entry)
        return entry

    def save(self, draft: Draft, job: str) -> None:
        """Move the draft's changes to disk, where `resume` finds them after a crash."""
        with self._database.transaction():
            if not draft.saved:
                self.discard_draft()
            for owner, amount in draft.changes.items():
                self._add("draft", owner, amount)
            self._saved["draft"] = _Saved(
                job,
                draft.balance(),
                draft.base,
                draft.commitments,
                draft.statistics,
                draft.left_out,
            )
        draft.changes, draft.saved, draft.job = {}, True, job

    def book_all(self, draft: Draft, deltas: Iterable[tuple[str, Floats]]) -> None:
        """By owner. A draft that grows large on the way is saved, and again once it is whole."""
        spilled = False
        with self._database.transaction():
            for owner, delta in deltas:
                draft.book(owner, delta)
                if self.may_spill and len(draft.changes) * len(draft.total) > _MOST_IN_MEMORY:
                    self.save(draft, draft.job)
                    spilled = True
            if spilled:
                self.save(draft, draft.job)

    def resume(self, job: str) -> Draft | None:
        saved = self._saved.get("draft")
        if saved is None or saved.job != job:
            return None
        draft = _draft(saved.balance, saved.base)
        draft.commitments, draft.saved, draft.job = saved.commitments, True, job
        draft.statistics, draft.left_out = saved.statistics, saved.left_out
        return draft

    def discard_draft(self) -> None:
        with self._database.transaction():
            self._database.execute("DELETE FROM entries WHERE book = 'draft'")
            del self._saved["draft"]

    def _amount(self, book: str, owner: str) -> Ints:
        query = "SELECT amount FROM entries WHERE book = ? AND owner = ?"
        rows = self._database.execute(query, book, owner)
        return _unpack(rows[0][0]) if rows else np.zeros(1, np.int64)

    def _add(self, book: str, owner: str, amount: Ints) -> None:
        self._write(book, owner, amount + self._amount(book, owner))

    def _write(self, book: str, owner: str, amount: Ints) -> None:
        if amount.any():
            # An update overwrites the pages. A replacement would first zero them, and take others.
            insert = (
                "INSERT INTO entries VALUES (?, ?, ?) "
                "ON CONFLICT (book, owner) DO UPDATE SET amount = excluded.amount"
            )
            self._database.execute(insert, book, owner, _pack(amount))
        else:
            self._database.execute("DELETE FROM entries WHERE book = ? AND owner = ?", book, owner)


class Ledger(Drafting):
    def commit(self, draft: Draft, *, undoable: bool = False) -> None:
        with self._database.transaction():
            self.forget_earlier()
            if undoable:
                self._keep_earlier()
            if draft.base:
                self._balances["base"] = draft.base
                self._database.execute("DELETE FROM entries WHERE book = 'live'")
                self._database.execute("DELETE FROM sheets")
            self._keep_statistics(draft)
            self._keep_totals(draft)
            for owner in self.owners("draft") if draft.saved else []:
                self._add("live", owner, self._amount("draft", owner))
            for owner, amount in draft.changes.items():
                self._add("live", owner, amount)
            self._balances["balance"] = draft.balance()
            self.discard_draft()
            self.check()

    def roll_back(self) -> Draft | None:
        """Undo the last commit, if that was undoable. The draft is the ledger as it then stands."""
        with self._database.transaction():
            if self._balances.get("earlier balance") is None:
                return None
            for key in ("base", "balance"):
                self._balances[key] = self._balances[f"earlier {key}"]
            self._database.execute("DELETE FROM entries WHERE book = 'live'")
            self._database.execute("UPDATE entries SET book = 'live' WHERE book = 'earlier'")
            self._database.execute("DELETE FROM sheets")
            self._database.execute("INSERT INTO sheets SELECT * FROM earlier_sheets")
            self._inputs["inputs"] = self._inputs.get("earlier inputs") or {}
            self.forget_earlier()
            del self._totals[_TOTALS]
            return self.draft()

    def widen(self, wider: Callable[[Ints], Ints]) -> Draft:
        """Map every amount to a model with one more class. The draft is the ledger after that."""
        with self._database.transaction():
            total = wider(_unpack(self.base.amount))
            self._balances["base"] = replace(self.base, amount=_pack(total))
            for owner in self.owners():
                total += (entry := wider(self._amount("live", owner)))
                self._write("live", owner, entry)
            for owned in self._statistics.values():
                wider_rows = replace(owned.packed, rows=[*owned.packed.rows, 0])
                self._statistics[owned.owner] = replace(owned, packed=wider_rows)
            del self._totals[_TOTALS]
            self._balances["balance"] = replace(self._balances["balance"], amount=_pack(total))
            return self.draft()

    def check(self) -> None:
        total = _unpack(self.base.amount)
        for owner in self.owners():
            total += self._amount("live", owner)
        if _pack(total) != self._balances["balance"].amount:
            raise Damaged("the ledger does not add up to the model; retrain from scratch")

    def _keep_statistics(self, draft: Draft) -> None:
        inputs = {} if draft.base else self.inputs()
        for owner, owned in draft.statistics.items():
            inputs.pop(owner, None)
            if owned is None:
                del self._statistics[owner]
                continue
            self._statistics[owner] = owned
            if owned.signed:
                inputs[owner] = InputInBrief.of(owned.signed)
        self._inputs["inputs"] = inputs

    def _keep_totals(self, draft: Draft) -> None:
        """Where none are kept, the next solving adds them up again."""
        if draft.totals and len(draft.totals.cells) <= _MOST_STORED_CELLS:
            self._totals[_TOTALS] = _Totals.of(draft.totals)
        elif draft.base or draft.statistics:
            del self._totals[_TOTALS]

    def _keep_earlier(self) -> None:
        for key in ("base", "balance"):
            self._balances[f"earlier {key}"] = self._balances[key]
        self._database.execute(
            "INSERT INTO entries SELECT 'earlier', owner, amount FROM entries WHERE book = 'live'"
        )
        self._database.execute("INSERT INTO earlier_sheets SELECT * FROM sheets")
        self._inputs["earlier inputs"] = self.inputs()

    def forget_earlier(self) -> None:
        del self._balances["earlier base"], self._balances["earlier balance"]
        del self._inputs["earlier inputs"]
        self._database.execute("DELETE FROM entries WHERE book = 'earlier'")
        self._database.execute("DELETE FROM earlier_sheets")


def _draft(balance: Balance, base: Balance | None) -> Draft:
    total, lineage = _unpack(balance.amount), set(balance.lineage)
    return Draft(total, balance.encoder, lineage, base, balance.drift, solved=balance.solved)
