"""Deleting means deleting: the bytes are gone from the disk, and a class stays forgotten."""

import numpy as np

from coordinator.training.metrics import Predictions
from edge_sdk.common.learning.runtime import runtime_for
from edge_sdk.common.learning.training import Examples
from protocol.model.manifest import Classes
from tests.coordinator.probes import entry_of, holders, pieces, rows_as_stored, weights_of
from tests.support import SPLIT


def test_a_removed_device_leaves_no_entry_rows_or_earlier_weights(hasty):
    fleet = hasty()
    weights, entry = weights_of(fleet), pieces(entry_of(fleet, "d0").tobytes())
    fleet.train(1)
    weights, entry = weights + weights_of(fleet), entry + pieces(entry_of(fleet, "d0").tobytes())
    rows = rows_as_stored(SPLIT.devices[0])
    assert holders(fleet, weights) == ["fleet", "d0", "d1", "d2", "d3"]
    assert (holders(fleet, entry), holders(fleet, rows)) == (["fleet"], ["d0"])

    assert fleet.forget(["d0"]).removal.unconfirmed == []

    assert holders(fleet, weights + entry + rows) == []


def test_an_offline_device_is_listed_and_wipes_when_it_returns(hasty):
    fleet = hasty()
    weights = weights_of(fleet)
    fleet.stop("d3")

    removal = fleet.forget(["d0"], method="retrain").removal

    assert removal.unconfirmed == [fleet.store.members["d3"].pseudonym]
    assert holders(fleet, weights) == ["d3"]
    fleet.start("d3")
    fleet.settle()
    assert holders(fleet, weights) == []


def test_a_forgotten_class_leaves_no_rows(hasty):
    fleet = hasty()
    parties = [SPLIT.coordinator, *SPLIT.devices]
    rows = [row for flows in parties for row in rows_as_stored(flows[flows.labels == "Scan"])]
    shipped = pieces(fleet.model.weights.astype("<f2").tobytes()[-200:])
    assert holders(fleet, rows) == holders(fleet, shipped) == ["fleet", "d0", "d1", "d2", "d3"]

    assert fleet.forget_class("Scan").removal.method == "feddam"

    assert holders(fleet, rows + shipped) == []


def test_a_forgotten_class_does_not_come_back(fleet):
    names, flows = fleet.model.classes.names, SPLIT.test[SPLIT.test.labels == "Scan"]

    def accuracy_without_the_mask():
        model, labels = fleet.model, np.full(len(flows), names.index("Scan"))
        rows = Examples(model.encoder.encode(flows), labels, np.ones_like(labels))
        unmasked = Classes(names, model.classes.benign)
        return Predictions.of(runtime_for(model.graphs), model.weights, rows, unmasked).accuracy()

    assert accuracy_without_the_mask() > 50
    fleet.forget_class("Scan")
    fleet.join("late", SPLIT.test)
    assert fleet.train(2).state == "published"

    assert accuracy_without_the_mask() <= 1
    assert fleet.model.classes.masked == [names.index("Scan")]
