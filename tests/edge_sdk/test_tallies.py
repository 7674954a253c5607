"""A recount gives the flows that an earlier tally counted, less those that have gone since."""

from collections import Counter
from contextlib import closing

import numpy as np
import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from edge_sdk.store import erasing
from edge_sdk.store.rows import BY_LABEL
from protocol.origins import microseconds
from protocol.receipts.selector import Selector
from tests.coordinator.probes import forest_fleet
from tests.places import SERVER, START, packed
from tests.support import DATASET, SPLIT

ROWS, NAMES = SPLIT.test[:3], DATASET.classes.names
HOSTS = ["198.51.100.1", "198.51.100.2", "198.51.100.3"]
rows, hosts, labels = st.integers(0, 2), st.integers(0, 2), st.integers(0, 2)
actions = st.one_of(
    st.tuples(st.just("add"), rows, hosts),
    st.tuples(st.just("add"), rows, hosts),
    st.tuples(st.just("label"), rows, labels),
    st.tuples(st.just("erase"), hosts, st.none()),
    st.tuples(st.just("tally"), st.none(), st.none()),
)


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setattr("edge_sdk.store.rows._HELD_OUT_BELOW", 0)
    with closing(forest_fleet(tmp_path, [ROWS[:0]])) as fleet:
        yield fleet.devices["d0"]


def counts(pages, tally):
    found = Counter()
    for label in range(len(NAMES)):
        for flows, copies in pages(tally, label):
            for numbers, count in zip(flows.numbers, copies.tolist(), strict=True):
                found[int((numbers == ROWS.numbers).all(axis=1).argmax()), label] += count
    return found


@given(st.lists(actions, min_size=6, max_size=25))
@example(
    [("add", 0, 0), ("add", 0, 1), ("tally", None, None), ("add", 0, 2), ("label", 0, 1),
     ("tally", None, None), ("add", 0, 1), ("erase", 2, None), ("erase", 0, None)]
)  # fmt: skip
@settings(max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture])
def test_any_history_of_twins_labels_and_erasures(store, history):
    flows, classes, tallies = {}, dict.fromkeys(range(3), 0), {}  # each flow has a time of its own
    with store.database.transaction(rehearsal=True):
        for time, (action, which, how) in enumerate(history):
            if action == "add":
                one = ROWS[which : which + 1]
                place = microseconds(START) + time, packed(HOSTS[how]), packed(SERVER)
                one = type(one)(one.numbers, one.words, one.labels, np.array([place], object))
                with store.rows.staged([(one, np.array([classes[which]]))]) as staged:
                    store.rows.merge(staged)
                flows[time] = which, how
            elif action == "label" and any(row == which for row, _ in flows.values()):
                store.rows.correct(ROWS[which : which + 1], how, by=BY_LABEL)
                classes[which] = how
            elif action == "erase":
                erasing.erase(
                    store, Selector.of(time.to_bytes(16, "big"), [HOSTS[which]]), store.clock()
                )
                flows = {at: flow for at, flow in flows.items() if flow[1] != which}
            elif action == "tally":
                counted = {at: (row, classes[row]) for at, (row, _) in flows.items()}
                tallies[store.rows.tallies.begin()] = counted

            for number, counted in tallies.items():
                recount = counts(store.rows.counted_by, number)
                assert recount == Counter(counted[at] for at in counted.keys() & flows)
                recount.update(counts(store.rows.changes_since, number))
                assert recount == Counter((row, classes[row]) for row, _ in flows.values())
