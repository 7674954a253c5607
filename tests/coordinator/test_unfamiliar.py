"""A forest tells flows that are unlike any site's benign traffic, with no labelled attack."""

from collections import Counter
from contextlib import closing
from itertools import combinations_with_replacement

import numpy as np
import pytest
from msgspec.structs import replace

from coordinator.demo.datasets import synthetic_dataset
from edge_sdk import Device, RescindError
from edge_sdk.detection.unfamiliar import Fence
from protocol.errors import Rejected
from protocol.model.encoder import Flows
from protocol.model.familiar import KnownPairs
from tests.coordinator.probes import forest_fleet, holders, operator, pieces, stop_all
from tests.places import records
from tests.support import SPLIT

FLOWS = synthetic_dataset(9000, seed=3).flows
BENIGN, ATTACKS = FLOWS[FLOWS.labels == "Benign"], FLOWS[FLOWS.labels != "Benign"][:500]


def device_of(fleet, name):
    return Device(fleet.devices[name].folder)


def alerts(device, flows):
    return [each for each in device.score(records(flows), unfamiliar=True) if each.alert]


def pairs_of(model, flows):
    return [set(combinations_with_replacement(row, 2)) for row in model.encoder.encode(flows)]


def test_benign_rows_alone_tell_attacks_within_the_budget(small_trees, tmp_path):
    large, small, fresh = BENIGN[:3000], BENIGN[3000:3200], BENIGN[3200:]
    with closing(forest_fleet(tmp_path, [large, small])) as fleet:
        with pytest.raises(RescindError, match="cannot tell unfamiliar flows"):
            alerts(device_of(fleet, "d0"), ATTACKS)
        fleet.train()
        model, device = fleet.model, device_of(fleet, "d0")

        assert not any(each.alert for each in device.score(records(ATTACKS)))
        found = alerts(device, ATTACKS)
        assert len(found) > 0.05 * len(ATTACKS)  # five times what chance would give
        assert {each.label for each in found} == {"unfamiliar"}
        for name in fleet.devices:  # 1%, and room for chance in so few rows
            assert len(alerts(device_of(fleet, name), fresh)) < 0.025 * len(fresh)
        # The small site holds too few rows back to set a limit of its own.
        assert Fence(model, fleet.devices["d1"]).limit == model.familiar.limit
        assert Fence(model, fleet.devices["d0"]).limit != model.familiar.limit

        device.label([found[0].id], "Benign")
        assert found[0].id not in {each.id for each in alerts(device, ATTACKS)}


def test_the_count_and_its_estimate_are_those_of_plain_sets(forest):
    model, benign = forest.model, forest.model.classes.benign[0]
    pages = (p for s in forest.devices.values() for p in s.rows.pages(benign, held_out=False))
    rows = Flows.concatenate([flows[np.repeat(np.arange(len(n)), n)] for flows, n in pages])
    counts = Counter(pair for pairs in pairs_of(model, rows) for pair in pairs)
    seen = {pair for pair, count in counts.items() if count > 1}
    left_out = [sum(counts[pair] - 1 < 2 for pair in pairs) for pairs in pairs_of(model, rows)]
    flows = SPLIT.test[:200]

    unseen = Fence(model, None).unseen(model.encoder.encode(flows))

    assert unseen.any()
    assert unseen.tolist() == [len(pairs - seen) for pairs in pairs_of(model, flows)]
    assert model.familiar.expected == pytest.approx(np.mean(left_out))


def test_a_pause_takes_out_what_a_removal_does_and_no_copy_stays(forest):
    before = forest.model.familiar
    assert "fleet" in holders(forest, traces := pieces(before.pairs[100:]))

    operator(forest).pause("d2")
    paused = forest.model.familiar
    operator(forest).resume("d2")
    assert forest.model.familiar == before
    stop_all(forest)
    forest.forget(["d2"])

    assert forest.model.familiar == paused != before
    assert "fleet" not in holders(forest, traces)


def test_a_new_class_keeps_it_and_a_budget_moves_its_limit(forest):
    before, forest.store.alarm_budget = forest.model.familiar, 5.0

    operator(forest).add_class("Worm")

    assert forest.model.familiar == replace(before, budget=5.0)
    assert forest.model.familiar.limit == pytest.approx(before.limit / 5)


def test_too_few_rows_for_the_budget_are_named(forest, caplog):
    forest.store.alarm_budget = 0.001
    operator(forest).add_class("Worm")
    forest.settle()

    assert "unfamiliar" not in {each.label for each in alerts(device_of(forest, "d0"), ATTACKS)}
    assert "too few benign rows" in caplog.text


def test_a_known_attack_keeps_its_class(forest):
    device = device_of(forest, "d0")
    plain = [each for each in device.score(records(ATTACKS)) if each.alert]

    assert plain
    assert [each for each in alerts(device, ATTACKS) if not each.unseen_pairs] == plain


@pytest.mark.parametrize("damage", [lambda pairs: pairs[:-40], lambda pairs: pairs[5:]])
def test_pairs_that_do_not_fit_are_refused(forest, damage):
    familiar, encoder = forest.model.familiar, forest.model.encoder
    with pytest.raises(Rejected):
        KnownPairs(replace(familiar, pairs=damage(familiar.pairs)), encoder.width, encoder.leaves)
