"""Forgetting is shown only by evidence that no method saw, and that could have failed."""

import msgspec
import pytest
from msgspec.structs import replace

from coordinator import Coordinator, RescindError
from coordinator.data.dataset import write_flows
from coordinator.demo.trigger import Trigger
from coordinator.unlearning.arfu.method import arfu
from coordinator.unlearning.arfu.profiles import PAPER
from coordinator.unlearning.registry import METHODS
from edge_sdk import verify
from edge_sdk.agent.worker import Worker
from tests.coordinator.probes import do_nothing, entry_of, operator, replacing, verdicts
from tests.support import DATASET, OWN_ROWS, SPLIT


def served(fleet, ask, *arguments, **options):
    """The removal that a request through the public API ends in, as its receipt states it."""
    number = ask(operator(fleet), *arguments, wait=False, **options).number
    fleet.settle()
    receipt = operator(fleet).requests()[number - 1].receipt
    return verify(receipt, fleet.folder / "fleet/coordinator.pub").removal


def test_a_poisoner_that_was_reimaged_takes_its_backdoor_along(fleet, simulate):
    trigger, tasks = Trigger.choose(OWN_ROWS, fleet.model, seed=1), []
    (unpoisoned := simulate()).train(4)  # the same rounds, which move a clean model's figure too
    clean = trigger.success(unpoisoned.model, SPLIT.test)
    fleet.add("d0", trigger.poison(SPLIT.devices[0], seed=1))
    fleet.train(4)
    assert trigger.success(fleet.model, SPLIT.test) > clean + 30
    (canary,) = fleet.store.members["d0"].canaries

    class Watched(Worker):
        def perform(self, task):
            tasks.append(msgspec.msgpack.encode(task))
            return super().perform(task)

    fleet.reimage("d0", SPLIT.devices[0])
    fleet.stop("d0")
    fleet.start("d0", Watched)
    removal = fleet.withdraw("d0").removal

    assert (removal.method, removal.forgetting_shown) == ("arfu", True)
    assert trigger.success(fleet.model, SPLIT.test) < clean + 3
    assert len(tasks) > 10
    assert not any(canary.seed in task for task in tasks)


def test_arfu_as_published_never_shows_forgetting(hasty):
    gentle = replace(PAPER, rounds=2, shadows=2, learning_rate=1e-6, bad_round_budget=1)
    methods = METHODS | {"arfu": arfu(gentle)}

    removal = hasty(methods=methods).withdraw("d0", SPLIT.devices[0][:200]).removal

    assert (removal.method, removal.forgetting_shown) == ("arfu", False)
    assert "rest on the rows that it worked against" in removal.notes[-1]


def test_a_suppressed_class_is_not_shown_and_a_strict_request_retrains(hasty):
    lenient = served(hasty(), Coordinator.forget, label="Scan")
    strict = served(hasty(), Coordinator.forget, label="Scan", strict=True)

    assert (lenient.strength, lenient.forgetting_shown) == ("suppressed", False)
    assert (strict.method, strict.forgetting_shown) == ("retrain", True)


def test_a_class_that_the_model_never_named_proves_nothing(hasty, tmp_path):
    fleet = hasty(methods=replacing("feddam", do_nothing))
    operator(fleet).add_class("Novel")
    rows = write_flows(tmp_path / "novel.csv", DATASET.schema, SPLIT.test[:60])
    operator(fleet).add_rows(rows, label="Novel")

    removal = served(fleet, Coordinator.forget, label="Novel")

    assert "names only 0.0%" in removal.escalations[0].refusal
    assert {c.name: c.verdict for c in removal.checks}["forget accuracy"] == "inconclusive"


def test_feddam_chooses_its_strength_without_the_rows_that_audit_it(hasty):
    usual, other = hasty(), hasty()
    validation = other.store.own_rows["validation"]
    scan = other.model.classes.names.index("Scan")
    # Wrong labels on half of the other rows would mislead any choice that was made on them.
    labels = [
        0 if row % 2 and label != scan else label for row, label in enumerate(validation.labels)
    ]
    other.store.own_rows["validation"] = replace(validation, labels=labels)

    assert usual.forget_class("Scan").removal.after == other.forget_class("Scan").removal.after


def test_one_devices_canaries_do_not_vouch_for_another(hasty):
    fleet = hasty()
    fleet.withdraw("d1", SPLIT.devices[1][:1])  # which reveals its canary

    removal = served(fleet, Coordinator.forget, devices=["d0", "d1"])

    assert (verdicts(removal)["canaries"], removal.forgetting_shown) == ("inconclusive", False)


@pytest.mark.parametrize(
    "more", [{"method": "retrain"}, {"strict": True}], ids=["retrain", "strict"]
)
@pytest.mark.parametrize("what", [{"devices": ["d0"]}, {"label": "Scan"}], ids=["device", "class"])
def test_what_was_removed_approximately_can_be_retrained_away(hasty, what, more):
    fleet = hasty()
    first = served(fleet, Coordinator.forget, **what)
    with pytest.raises(RescindError, match="ask for an exact removal"):
        operator(fleet).forget(**what, wait=False)

    second = served(fleet, Coordinator.forget, **what, **more)

    assert first.strength != "exact"
    assert (second.method, second.forgetting_shown) == ("retrain", True)
    assert second.request.subjects == first.request.subjects
    assert fleet.store.ledger.lineage.isdisjoint(fleet.store.requests[1].sources)
    with pytest.raises(RescindError, match=r"covered by request 2; see `rescind requests`$"):
        operator(fleet).forget(**what, **more, wait=False)


def test_withdrawn_rows_can_be_retrained_away_and_their_device_stays(hasty):
    fleet = hasty()
    first = fleet.withdraw("d0", SPLIT.devices[0][:40])

    second = served(fleet, Coordinator.retry, first.number, method="retrain")

    assert (second.strength, second.request.consent) == ("exact", first.asked.consent)
    assert entry_of(fleet, "d0") is not None
    assert fleet.devices["d0"].rows.total() == len(SPLIT.devices[0]) - 40


@pytest.mark.parametrize("compromised", [False, True])
def test_a_withdrawal_that_is_under_way_can_be_asked_to_retrain(hasty, compromised):
    fleet = hasty()

    class Interrupted(Worker):
        def reveal(self, step):
            if step.round == 2:
                asked = {"method": "retrain", "compromised": compromised, "wait": False}
                assert operator(fleet).forget(devices=["d0"], **asked).number == 1
            return super().reveal(step)

    fleet.stop("d0")
    fleet.start("d0", Interrupted)

    assert fleet.withdraw("d0").removal.method == "retrain"
    assert [model.cause for model in operator(fleet).models()][2:] == ["request 1"]


def test_a_strict_operator_is_heard_while_a_device_withdraws(hasty):
    fleet = hasty("joined")
    fleet.train(1)  # too little to leave a trace
    fleet.ask_to_withdraw("d0")

    removal = served(fleet, Coordinator.forget, devices=["d0"], strict=True)

    assert (removal.request.number, removal.method) == (1, "retrain")


def test_a_receipt_and_the_status_give_one_figure(hasty):
    fleet = hasty()
    before = operator(fleet).status().model

    removal = served(fleet, Coordinator.forget, devices=["d0"])

    (figures,) = (check.figures for check in removal.checks if check.name == "utility")
    assert figures == {
        f"{name}_{moment}": getattr(model, name)
        for name in ("macro_f1", "detected", "false_alarms")
        for moment, model in (("before", before), ("after", operator(fleet).status().model))
    }
