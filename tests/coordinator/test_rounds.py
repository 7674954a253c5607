"""Training runs among devices that are absent, slow, broken or hostile."""

from unittest.mock import patch

import numpy as np
import pytest

from coordinator.fleet.dispatcher import Stopped
from coordinator.models.neural import family
from coordinator.store.ledger import HOUSE, to_float
from coordinator.training.aggregation import Contribution, clipped_mean
from coordinator.training.learning_rates import LocalTraining
from edge_sdk.common.storage.layout import MODEL_FILE
from protocol.model.tensors import Tensor
from protocol.transport.memory import Faults
from protocol.wire.steps import Update
from tests.coordinator.probes import assert_ledger_adds_up, entries, entry_of, meddle, queue_run


def contributors(fleet):
    return [name for name in fleet.devices if entry_of(fleet, name) is not None]


def fall_silent_during_the_round(fleet, name):
    def cut_off(update):
        fleet.agents[name].channel.link.publish = lambda topic, packet: None
        return update

    meddle(fleet, name, cut_off)


def test_a_quorum_is_enough(hasty):
    fleet = hasty("joined")
    fleet.stop("d3")

    assert fleet.train(1).state == "published"
    assert contributors(fleet) == ["d0", "d1", "d2"]


def test_a_run_fails_when_nobody_is_online(hasty):
    fleet = hasty("joined")
    for name in fleet.devices:
        fleet.stop(name)

    run = fleet.train(1)

    assert (run.state, str(fleet.model.version)) == ("failed", "1.1")
    assert "rescind-edge run" in run.note


def test_a_quorum_closes_the_round_without_a_straggler(hasty):
    fleet = hasty("joined")
    fall_silent_during_the_round(fleet, "d3")

    assert fleet.train(1).state == "published"
    assert contributors(fleet) == ["d0", "d1", "d2"]
    assert fleet.broker.clock < fleet.store.config.recipe.round_seconds


def test_the_deadline_ends_a_round_that_has_no_quorum(hasty):
    fleet = hasty("joined")
    for name in fleet.devices:
        fall_silent_during_the_round(fleet, name)

    assert fleet.train(1).state == "failed"
    assert 1 <= fleet.broker.clock / fleet.store.config.recipe.round_seconds < 2
    assert entries(fleet.store.database) == {}


@pytest.mark.parametrize(
    ("value", "surplus", "reason"),
    [(np.nan, 0, "non-finite"), (np.inf, 0, "non-finite"), (0.1, 1, "malformed")],
)
def test_a_broken_update_is_counted_and_dropped(hasty, value, surplus, reason):
    fleet = hasty("joined")
    values = np.full(fleet.model.graphs.parameters + surplus, value, np.float32)
    meddle(fleet, "d0", lambda _: Update(Tensor.encode(values, "float32")))

    assert fleet.train(1).state == "published"
    assert contributors(fleet) == ["d1", "d2", "d3"]
    assert fleet.service.dispatcher.channel.drops[reason] == 1


def test_a_huge_update_is_clipped_to_half_as_long_again_as_the_median(hasty):
    fleet = hasty("joined")
    values = np.full(fleet.model.graphs.parameters, 1e38, np.float32)
    meddle(fleet, "d0", lambda _: Update(Tensor.encode(values, "float32")))

    assert fleet.train(1).state == "published"
    rows = {m.pseudonym: sum(m.counts) for m in fleet.store.members.values()}
    rows[HOUSE] = sum(fleet.store.own_rows["seed"].copies)
    booked = entries(fleet.store.database)
    lengths = {o: np.linalg.norm(to_float(booked[o])) / np.sqrt(n) for o, n in rows.items()}
    hostile = lengths[fleet.store.members["d0"].pseudonym]
    assert hostile == pytest.approx(1.5 * np.median(list(lengths.values())), rel=1e-3)


def test_even_a_hostile_majority_is_clipped_to_three_times_the_houses_own():
    own, huge = np.ones(4, np.float32), Tensor.encode(np.full(4, 1e6, np.float32), "float32")

    house, *others = clipped_mean(own, [Contribution.checked(huge, 4, b"")] * 3, [0.25] * 4)

    np.testing.assert_allclose(others, [3 * house] * 3, rtol=1e-6)


def test_lost_repeated_and_reordered_packets_do_not_change_the_result(hasty):
    calm, stormy = hasty("joined"), hasty("joined", faults=Faults(0.1, 0.3, 0.3))

    assert calm.train(2).state == stormy.train(2).state == "published"

    assert stormy.service.dispatcher.channel.drops["replayed"]
    assert stormy.model.digest == calm.model.digest
    assert {device.model().digest for device in stormy.devices.values()} == {calm.model.digest}


def test_a_compromised_device_makes_a_running_training_start_again(hasty):
    fleet, seen = hasty("joined"), []
    number = queue_run(fleet, rounds=3)

    def report_d0_in_the_second_round(update):
        seen.append(len(fleet.store.runs[number].curve))
        if len(seen) == 2:
            fleet.intake.forget_devices(["d0"], method="auto", compromised=True, strict=False)
        return update

    meddle(fleet, "d1", report_d0_in_the_second_round)
    source = fleet.store.members["d0"].source
    fleet.settle()

    assert seen == [0, 1, 0, 1, 2]
    assert [r.cause for r in fleet.store.releases.values()[1:]] == ["request 1", "training run 1"]
    assert contributors(fleet) == ["d1", "d2", "d3"]
    assert source not in fleet.store.ledger.lineage


def test_a_run_is_published_only_once_the_folder_and_the_devices_hold_its_model(hasty, monkeypatch):
    fleet = hasty("joined")
    number = queue_run(fleet, rounds=1)

    with patch.object(fleet.store, "write_files", side_effect=Stopped), pytest.raises(Stopped):
        fleet.settle()
    assert (fleet.store.runs[number].state, str(fleet.model.version)) == ("running", "1.2")
    fleet.service.work()

    assert (fleet.store.runs[number].state, str(fleet.model.version)) == ("published", "1.2")
    assert (fleet.store.folder / MODEL_FILE).read_bytes() == fleet.model.to_bytes()
    assert {device.model().digest for device in fleet.devices.values()} == {fleet.model.digest}


def test_a_clearly_worse_run_is_not_published(hasty, monkeypatch):
    fleet = hasty()
    model, entry = fleet.model.digest, entry_of(fleet, "d0")
    monkeypatch.setattr(family, "training_schedule", lambda *_: [LocalTraining(1.0, steps=4)])

    run = fleet.train(1)

    assert (run.state, fleet.model.digest) == ("rejected", model)
    assert fleet.devices["d0"].model().digest == model
    assert fleet.store.ledger.owners("draft") == []
    np.testing.assert_array_equal(entry_of(fleet, "d0"), entry)
    assert_ledger_adds_up(fleet)
