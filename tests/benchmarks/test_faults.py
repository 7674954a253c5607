"""A short run of the fault suite, and its accounting against books that were cooked."""

import itertools
import shutil
from contextlib import closing

import numpy as np
import pytest

from benchmarks.suites import faults
from benchmarks.suites.faults import checks
from benchmarks.suites.faults.checks import miscounted
from benchmarks.suites.faults.episode import NEWCOMER, Episode
from benchmarks.suites.faults.rig import FAULTS, Rig
from benchmarks.witness import Sent
from protocol.model.tensors import Tensor
from protocol.wire.steps import Cell
from tests.coordinator.probes import exact_fleet
from tests.e2e.conftest import MOSQUITTO
from tests.support import SPLIT, require


@pytest.mark.long
def test_one_fault_of_each_kind_loses_nothing(templates, tmp_path):
    require(shutil.which(MOSQUITTO), "mosquitto")
    shutil.copytree(templates / "joined", tmp_path, dirs_exist_ok=True)
    held = {f"d{number}": rows for number, rows in enumerate(SPLIT.devices)}
    order = itertools.cycle(FAULTS[::-1])

    with closing(Rig(tmp_path, seed=1)) as rig:
        episode = Episode(rig, held, SPLIT.test, seed=1, order=lambda phase: next(order))
        episode.join(times=1)
        episode.add(SPLIT.test, NEWCOMER)
        episode.train(rounds=6, faults=2)
        episode.switch("forest")
        episode.erase("put back")
        episode.forget_device()
        figures = episode.figures()

    assert {name: figures.get(name, 0) for name in faults.NEVER} == dict.fromkeys(faults.NEVER, 0)
    assert (figures["faults"], figures["runs"], figures["receipts"]) == (16, 3, 2)
    struck = {name.partition("/")[2] for name in figures}
    assert struck >= {"evaluating", "switching"}


@pytest.mark.parametrize(
    ("weights", "rounds", "errors"),
    [
        ((0.5, 0, 0.5, 0), 2, 0),
        ((0, 0.5, 0.1, 0), 2, 0),  # the round was played again, and the next one was clipped
        ((1.0, 0, 0.5, 0), 2, 1),
        ((0.25, 0.25, 0.5, 0), 2, 1),
        ((0.5, 0, 0.5, 0), 1, 1),
        ((0.5, 0, 0.5, 0.1), 2, 1),  # the last was never sent
    ],
)
def test_the_accounting_finds_an_update_that_counted_twice(weights, rounds, errors):
    deltas = np.linalg.qr(np.random.default_rng(1).normal(size=(50, 4)))[0].T.astype(np.float32)
    sent = [
        ("a", Sent(start, Tensor.encode(delta, "float32")))
        for start, delta in zip((b"1", b"1", b"2"), deltas, strict=False)
    ]

    assert miscounted({"a": np.array(weights) @ deltas}, sent, {"a": 9}, 9, rounds) == errors


def test_the_recount_finds_rows_that_counted_twice(tmp_path):
    with closing(exact_fleet(tmp_path)) as fleet:
        fleet.join("a", SPLIT.devices[0][:300])
        assert fleet.train().released
        store, device, classes = fleet.store, fleet.devices["a"], len(fleet.model.classes.names)
        rows = checks.snapshot(device, classes)
        cells = store.scores[fleet.model.version]["a"].cells

        assert checks.miscounted_statistics(store, {"a": [rows]}) == 0
        assert checks.miscounted_statistics(store, {"a": [[2 * pages for pages in rows]]}) == 1
        assert not checks.misjudged(cells, device, fleet.model)
        assert checks.misjudged([*cells, Cell(0, 0, 0, 1)], device, fleet.model)
