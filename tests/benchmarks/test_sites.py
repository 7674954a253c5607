"""The `sites` suite on made-up rows: no vector is on two sides of a split, and its parts run."""

import csv
import gzip
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest

from benchmarks.results import Trial
from benchmarks.suites import sites
from benchmarks.suites.sites import crowds, gate, leakage, leaving, quality, report, spaces
from benchmarks.suites.sites.spaces import SiteSpace, with_model
from benchmarks.suites.sites.splits import IOT_23, site_split
from protocol.model.encoder import Flows

NUMBERS = ["duration", "missed_bytes"] + [
    f"{side}_{what}" for side in ("orig", "resp") for what in ("bytes", "pkts", "ip_bytes")
]
LABELS = ("Benign", "Scan", "Flood")


@pytest.fixture
def space(tmp_path, monkeypatch):
    """Two sites, which have seen the same numbers under different protocols."""
    monkeypatch.setattr(spaces, "HOME_ROWS", 100)
    monkeypatch.setattr(gate, "HELD_BACK", 5)
    random, file = np.random.default_rng(1), tmp_path / Path(IOT_23).name
    vectors = [random.uniform(1, 2, len(NUMBERS)) * 10 ** (row % 3) for row in range(300)]
    with gzip.open(file, "wt", newline="") as text:
        lines = csv.writer(text)
        lines.writerow(["site", "label", "proto", "conn_state", *NUMBERS])
        for site, protocol in (("Malware-34-1", "tcp"), ("Other", "udp")):
            lines.writerows(
                [site, LABELS[n % 3], protocol, "S0", *v] for n, v in enumerate(vectors)
            )
    return SiteSpace(file, 1, tmp_path)


def vectors_of(*parts):
    return {row.tobytes() for row in Flows.concatenate(list(parts)).numbers}


def test_equal_vectors_stay_on_one_side(space):
    whole, tuning = site_split(space.data, 1), site_split(space.data, 1, tuning=True)

    sides = [vectors_of(*side.values()) for side in (tuning.training, tuning.test, whole.test)]

    assert all(one and other and not one & other for one, other in combinations(sides, 2))
    assert sides[0] | sides[1] == vectors_of(*whole.training.values())


def test_every_fleet_holds_the_same_rows(space):
    exact, forest = (with_model(space, model).split for model in ("exact", "forest"))
    cut = with_model(space, "forest", pieces=7).split

    assert (len(exact.coordinator), len(forest.coordinator), len(cut.devices)) == (100, 0, 7)
    assert not vectors_of(exact.coordinator) & vectors_of(exact.devices[0])
    assert len({sum(map(len, [*s.devices, s.coordinator])) for s in (exact, forest, cut)}) == 1


def test_the_parts_run_and_are_reported(space):
    forest = with_model(space, "forest")

    arms = {
        "forest": quality.first_run(forest),
        report.POOLED: quality.lightgbm(forest),
        report.CORRECTED: quality.corrected(forest),
        report.TOLD: quality.lightgbm(forest, told_sites=True),
        report.LEAKAGE: leakage.measure(forest),
        report.HALF_LEAVE: leaving.half_leave(forest),
        report.POISONED: gate.poisoned_runs(forest, most=1),
        report.HONEST_FOREST: gate.honest_instalments(forest, instalments=2),
        report.among(100): crowds.removal_times(forest, size=5, repeats=1),
    }

    trials = [Trial(space.data.name, 1, arms)]
    assert arms["forest"]["macro_f1"] > 90 > arms["forest"]["base_macro_f1"]
    assert arms[report.HALF_LEAVE][f"{leaving.LEFT}/{leaving.STAYING}"] > 50
    assert arms[report.among(100)]["slowest"] > 0
    assert sites.targets(trials)[0].value is not None
    assert leaving.NEVER in sites.describe(trials, space.folder)
