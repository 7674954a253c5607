"""An auditor who has only an earlier release can check what today's coordinator signs."""

import json
from contextlib import closing

import msgspec
import pytest

from coordinator.data.dataset import write_flows
from edge_sdk import verify
from tests.coordinator.probes import exact_fleet, forest_fleet, operator
from tests.releases.earlier import holds
from tests.support import DATASET, SPLIT


@pytest.fixture
def old_verdicts(old_edge, shell):
    """Its `verify` reads each receipt of a fleet, and a bundle, as today's does."""

    def agreed(file, key):
        old = shell.json(f"{old_edge} verify {file} --key {key}")
        assert holds(json.loads(msgspec.json.encode(verify(file, key))), old)
        return old

    def read(fleet):
        key, bundle = fleet.folder / "fleet/coordinator.pub", shell.folder / "bundle"
        removals = [agreed(each.receipt, key)["removal"] for each in operator(fleet).requests()]
        operator(fleet).export(1, bundle)
        assert (bundle / "wipes.json").exists()  # which that release knows nothing of
        return [(x["request"]["scope"], x["method"]) for x in removals], agreed(bundle, key)

    return read


def remove_own_rows(fleet):
    file = write_flows(fleet.folder / "own.csv", DATASET.schema, SPLIT.coordinator[:10])
    operator(fleet).remove_rows(file, wait=False)
    fleet.settle()


def test_the_receipts_of_a_network(hasty, old_verdicts):
    fleet = hasty()
    fleet.withdraw("d0")
    fleet.forget(["d1"], compromised=True)
    fleet.withdraw("d2", SPLIT.devices[2][:20])
    fleet.forget_class("Scan")
    fleet.join("idle", SPLIT.test[:20])
    fleet.forget(["idle"])
    fleet.forget(["d1"], method="retrain")
    remove_own_rows(fleet)

    removals, bundle = old_verdicts(fleet)

    assert removals == [
        ("device", "arfu"),
        ("device", "subtract"),
        ("rows", "subtract"),
        ("class", "feddam"),
        ("device", "discard"),
        ("device", "retrain"),
        ("own", "retrain"),
    ]
    assert [retest["passed"] for retest in bundle["retests"]] == [True]
    assert bundle["forgetting_shown"]


def test_the_receipts_of_the_exact_model(tmp_path, old_verdicts):
    with closing(exact_fleet(tmp_path)) as fleet:
        for number, rows in enumerate(SPLIT.devices[:2]):
            fleet.join(f"d{number}", rows[:150])
        fleet.train()
        fleet.withdraw("d0")
        fleet.withdraw("d1", SPLIT.devices[1][:20])
        fleet.forget_class("Scan")
        remove_own_rows(fleet)

        removals, bundle = old_verdicts(fleet)

    assert removals == [
        ("device", "exact"),
        ("rows", "exact"),
        ("class", "exact"),
        ("own", "exact"),
    ]
    assert bundle["forgetting_shown"]


def test_the_receipt_of_a_forest(small_trees, tmp_path, old_verdicts):
    with closing(forest_fleet(tmp_path, [rows[:150] for rows in SPLIT.devices[:2]])) as fleet:
        fleet.train()
        fleet.withdraw("d0")
        assert fleet.model.familiar  # which that release knows nothing of

        removals, bundle = old_verdicts(fleet)

    assert removals == [("device", "exact")]
    assert bundle["forgetting_shown"]
