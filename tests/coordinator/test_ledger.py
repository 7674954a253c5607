"""weights = base + one entry per device + house, whatever is done."""

import tempfile
from collections import defaultdict
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from coordinator.store.ledger import HOUSE, SCHEMA, Balance, Draft, Ledger, to_fixed
from coordinator.store.records import Run
from edge_sdk.common.storage.database import Database
from protocol.errors import RescindError
from protocol.model.encoder import Encoder, Schema
from tests.coordinator.probes import assert_ledger_adds_up, entries, entry_of
from tests.support import SPLIT

ENCODER = Encoder(Schema([], [], "label"), [], [])
SIZE = 3

vectors = st.lists(st.floats(-8, 8, width=32), min_size=SIZE, max_size=SIZE).map(np.float32)
owners = st.sampled_from(["a", "b", HOUSE])
KINDS = ["book", "book", "book", "take_out", "save", "resume", "discard", "rebase", "commit"]
operations = st.tuples(st.sampled_from(KINDS), owners, vectors)


@contextmanager
def new_ledger():
    with tempfile.TemporaryDirectory() as folder:
        schema = f"CREATE TABLE meta (key PRIMARY KEY, record BLOB); {SCHEMA}"
        with closing(Database(Path(folder) / "ledger.db", 1, schema)) as database:
            database.execute("PRAGMA synchronous = OFF")
            ledger = Ledger(database)
            ledger.commit(Draft.from_base(Balance.of(np.zeros(SIZE, np.float32), ENCODER, [])))
            yield ledger, database


def accounts(amounts=()):
    return defaultdict(lambda: np.zeros(SIZE, np.int64), amounts)


def non_zero(amounts):
    return {owner: amount.tolist() for owner, amount in amounts.items() if amount.any()}


@settings(max_examples=150)
@given(st.lists(operations, min_size=8, max_size=30))
def test_the_ledger_matches_plain_accounts_after_every_operation(sequence):
    with new_ledger() as (ledger, database):
        draft, drafted, saved, committed = ledger.draft(), accounts(), None, accounts()
        for kind, owner, vector in [*sequence, ("commit", None, None)]:
            if kind == "book":
                draft.book(owner, vector)
                drafted[owner] = drafted[owner] + to_fixed(vector)
            elif kind == "take_out":
                assert ledger.take_out(draft, owner).tolist() == drafted[owner].tolist()
                del drafted[owner]
            elif kind == "save":
                ledger.save(draft, "job")
                saved = accounts(drafted)
            elif kind == "resume":
                resumed = Ledger(database).resume("job")
                assert (resumed is None) == (saved is None)
                draft, drafted = (
                    resumed or ledger.draft(),
                    accounts(saved if resumed else committed),
                )
            elif kind == "discard":
                ledger.discard_draft()
                draft, drafted, saved = ledger.draft(), accounts(committed), None
            elif kind == "rebase":
                draft = Draft.from_base(Balance.of(vector, ENCODER, []))
                drafted = accounts({"base": to_fixed(vector)})
            else:
                ledger.commit(draft)
                draft, saved, committed = ledger.draft(), None, accounts(drafted)

            stored = entries(database) | {"base": np.frombuffer(ledger.base.amount, "<i8")}
            assert non_zero(stored) == non_zero(committed)
            assert (ledger.draft().total == sum(stored.values())).all()
            assert (draft.total == sum(drafted.values())).all()


def test_a_draft_that_does_not_add_up_is_not_committed():
    with new_ledger() as (ledger, database):
        draft = ledger.draft()
        draft.book("a", np.ones(SIZE, np.float32))
        draft.total += 1

        with pytest.raises(RescindError, match="does not add up"):
            ledger.commit(draft)
        assert entries(database) == {}
        assert not ledger.draft().total.any()


def test_a_saved_draft_is_resumed_only_by_its_own_job():
    with new_ledger() as (ledger, _):
        ledger.save(ledger.draft(), "run 1")

        assert ledger.resume("run 2") is None


@pytest.mark.parametrize("value", [np.nan, np.inf, -1e6])
def test_diverged_weights_cannot_be_booked(value):
    with pytest.raises(RescindError, match="diverged"):
        to_fixed(np.float32([0, value]))


def test_the_released_weights_add_up_after_every_kind_of_operation(hasty):
    fleet, rows = hasty(), SPLIT.devices[0]

    def join_and_train():
        fleet.join("late", SPLIT.test)
        return fleet.train(1)

    for operation in [
        lambda: fleet.train(1),
        lambda: fleet.forget_class("Scan"),
        lambda: fleet.forget(["d1"]),
        lambda: fleet.withdraw("d0", rows[rows.labels != "Scan"][:40]),
        join_and_train,
        lambda: fleet.forget(["d2"], method="retrain"),
        lambda: fleet.train(3, from_scratch=True),
        lambda: fleet.withdraw("d3"),
    ]:
        version = fleet.model.version
        done = operation()
        assert done.state == ("published" if isinstance(done, Run) else "deployed")
        assert fleet.model.version > version
        assert_ledger_adds_up(fleet)

    remaining = [name for name in fleet.devices if entry_of(fleet, name) is not None]
    assert remaining == ["d0", "late"]
