"""A short run of the fault suite, and its accounting against books that were cooked."""

import shutil
from contextlib import closing

import numpy as np
import pytest

from benchmarks.suites import faults
from benchmarks.suites.faults.accounting import miscounted
from benchmarks.suites.faults.episode import Episode
from benchmarks.suites.faults.rig import FAULTS, Rig
from benchmarks.witness import Sent
from protocol.model.tensors import Tensor
from tests.e2e.conftest import MOSQUITTO
from tests.support import SPLIT, require


def test_one_fault_of_each_kind_loses_nothing(templates, tmp_path):
    require(shutil.which(MOSQUITTO), "mosquitto")
    shutil.copytree(templates / "joined", tmp_path, dirs_exist_ok=True)
    held = {f"d{number}": rows for number, rows in enumerate(SPLIT.devices)}

    with closing(Rig(tmp_path, seed=1)) as rig:
        episode = Episode(rig, held, SPLIT.test, seed=1, order=iter(FAULTS[::-1]))
        episode.add(SPLIT.test)
        episode.train(rounds=12, faults=6)
        episode.forget_device()
        figures = episode.figures()

    assert {name: figures[name] for name in faults.NEVER} == dict.fromkeys(faults.NEVER, 0)
    assert (figures["faults"], figures["runs_published"], figures["receipts"]) == (10, 1, 1)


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
