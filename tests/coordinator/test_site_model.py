"""A site's own correction and baseline: they follow its rows at once, and never leave it."""

from collections import Counter
from contextlib import closing
from itertools import combinations_with_replacement

import numpy as np
import pytest

from coordinator.demo.datasets import synthetic_dataset
from coordinator.store.queries import Evaluation
from edge_sdk import Device, RescindError
from edge_sdk.common.learning.leaves import Pairs, ridge
from edge_sdk.store.site_model import site_model
from protocol.model.encoder import Flows
from tests.coordinator.probes import forest_fleet, holders, operator, pieces
from tests.places import HOST, placed, records
from tests.support import SPLIT

FLOWS = synthetic_dataset(9000, seed=3).flows
BENIGN, ATTACKS = FLOWS[FLOWS.labels == "Benign"], FLOWS[FLOWS.labels != "Benign"][:500]


def device_of(fleet, name):
    return Device(fleet.devices[name].folder)


def alerts(device, flows, **options):
    return [each for each in device.score(records(flows), **options) if each.alert]


def much_like(flow, count, label, seed):
    """One service's flows."""
    noise = np.random.default_rng(seed).lognormal(0, 0.01, (count, flow.numbers.shape[1]))
    numbers = (flow.numbers * noise).astype(np.float32)
    return Flows(numbers, flow.words.repeat(count, axis=0), np.full(count, label, object))


@pytest.fixture
def backups(forest):
    """Harmless flows that the fleet takes for a flood: some to store, and some that come later."""
    floods = SPLIT.test[SPLIT.test.labels == "Flood"]
    found = device_of(forest, "d1").score(records(floods))
    surest = max(range(len(found)), key=lambda place: found[place].score)
    return [much_like(floods[surest : surest + 1], 200, "Benign", seed) for seed in (1, 2)]


def test_benign_rows_silence_their_like_at_once_and_only_at_their_site(forest, backups):
    (stored, later), device = backups, device_of(forest, "d0")
    attacks = len(alerts(device, ATTACKS))
    assert len(alerts(device, later)) == 200

    added = device.add(records(stored), label="Benign")

    found = device.score(records(later))
    assert added.called_attacks == 200
    assert Counter((each.label, each.fleet_class) for each in found)["Benign", "Flood"] > 190
    assert len(alerts(device, ATTACKS)) > 0.98 * attacks
    assert len(alerts(device_of(forest, "d1"), later)) == 200


def test_a_labelled_attack_is_caught_at_once_and_its_alert_says_why(small_trees, tmp_path):
    with closing(forest_fleet(tmp_path, [BENIGN[:50]])) as fleet:
        device = device_of(fleet, "d0")
        missed, later = (much_like(ATTACKS[:1], 20, "", seed) for seed in (1, 2))

        device.label([each.id for each in device.score(records(missed))], "Scan")

        found = alerts(device, later)
        assert len(found) > 15
        assert {(each.label, each.fleet_class) for each in found} == {("Scan", "Benign")}
        assert alerts(device, BENIGN[50:500]) == []


@pytest.mark.parametrize("how", ["withdrawal", "erasure"])
def test_it_follows_a_removal_and_no_trace_of_it_stays(forest, backups, how):
    (stored, later), device = backups, device_of(forest, "d0")
    device.add(records(placed(stored, HOST)))
    forest.settle()
    assert len(alerts(device, later)) < 10
    traces = pieces(site_model(forest.devices["d0"], forest.model)._fitted.correction)
    traces = [each for each in traces if len(set(each)) > 16]
    assert holders(forest, traces) == ["d0"]

    if how == "withdrawal":
        forest.withdraw("d0", stored)
    else:
        operator(forest).erase([HOST], wait=False)
        forest.settle()

    assert holders(forest, traces) == []
    assert len(alerts(device, later)) == 200


def test_evaluate_shows_both_and_the_gate_only_the_fleets_model(forest, backups):
    forest.add("d0", Flows.concatenate(backups))
    forest.settle()

    forest.service.answer_query(Evaluation())

    (site,) = (each for each in operator(forest).evaluate().sites if each.name == "d0")
    assert site.corrected.false_alarms < site.in_service.false_alarms / 2
    forest.train(hold=True)
    (judged,) = (each for each in operator(forest).evaluate().sites if each.name == "d0")
    assert (judged.in_service, judged.corrected) == (site.in_service, None)


def test_a_damaged_file_is_fitted_again(forest, backups):
    device_of(forest, "d0").add(records(backups[0]))
    found = alerts(device_of(forest, "d0"), backups[1])
    file = forest.devices["d0"].folder / "site-model"

    file.write_bytes(file.read_bytes()[:1000])

    assert alerts(device_of(forest, "d0"), backups[1]) == found


def test_benign_rows_alone_tell_attacks_within_the_budget_and_without_a_run(tmp_path):
    large, small, fresh = BENIGN[:3000], BENIGN[3000:3200], BENIGN[3200:]
    with closing(forest_fleet(tmp_path, [large, small])) as fleet:
        device = device_of(fleet, "d0")

        found = alerts(device, ATTACKS, unfamiliar=True)
        assert len(found) > 0.05 * len(ATTACKS)  # five times what chance would give
        assert {each.label for each in found} == {"unfamiliar"}
        for name in fleet.devices:  # 1%, and room for chance in so few rows
            assert len(alerts(device_of(fleet, name), fresh, unfamiliar=True)) < 0.025 * len(fresh)

        device.label([found[0].id], "Benign")
        assert found[0].id not in {each.id for each in alerts(device, ATTACKS, unfamiliar=True)}

        fleet.store.alarm_budget = 10.0
        operator(fleet).add_class("Worm")
        fleet.settle()
        assert 0.05 < len(alerts(device, fresh, unfamiliar=True)) / len(fresh) < 0.15


def test_a_site_without_benign_rows_says_so_and_a_known_attack_keeps_its_class(forest, caplog):
    forest.join("new", ATTACKS[:0])
    forest.settle()
    device = device_of(forest, "new")

    assert alerts(device, ATTACKS, unfamiliar=True) == alerts(device, ATTACKS) != []
    assert "too few benign rows" in caplog.text


def test_a_network_has_no_baseline(fleet):
    with pytest.raises(RescindError, match="cannot tell unfamiliar flows"):
        alerts(device_of(fleet, "d0"), ATTACKS, unfamiliar=True)


def test_pairs_and_their_estimate_are_those_of_plain_sets():
    random = np.random.default_rng(1)
    rows, asked = random.integers(8, size=(2, 5, 60), dtype=np.uint8)
    copies = random.integers(1, 3, 60)

    def pairs_of(some):
        return [set(combinations_with_replacement(enumerate(row), 2)) for row in some.T.tolist()]

    each_copy = pairs_of(rows.repeat(copies, axis=1))
    counts = Counter(pair for pairs in each_copy for pair in pairs)
    seen = {pair for pair, count in counts.items() if count > 1}

    found, expected = Pairs.reached(rows, copies, leaves=8, least=2)

    assert found.unseen(asked).tolist() == [len(pairs - seen) for pairs in pairs_of(asked)]
    left_out = [sum(counts[pair] - 1 < 2 for pair in pairs) for pairs in each_copy]
    assert expected == pytest.approx(np.mean(left_out))


def test_the_correction_is_the_ridge_solution():
    random = np.random.default_rng(1)
    rows, targets = random.integers(8, size=(5, 300), dtype=np.uint8), random.normal(size=300)
    weights, features = random.integers(1, 9, 300), np.hstack(np.eye(8)[rows])

    expected = np.linalg.solve(
        features.T * weights @ features + 20 * np.eye(40), features.T * weights @ targets
    )

    np.testing.assert_allclose(ridge(rows, weights, targets, 8, 20).ravel(), expected, atol=5e-3)
