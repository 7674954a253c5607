"""Every request ends, and no device holds up the others or spoils their model."""

import itertools
from contextlib import closing

import pytest
from msgspec.structs import replace

from coordinator import Coordinator, RescindError
from coordinator.unlearning.custom import custom
from coordinator.unlearning.registry import METHODS
from edge_sdk.agent.worker import Worker
from edge_sdk.common.readers.flows import Batch
from edge_sdk.store import withdrawing
from protocol.model.tensors import Tensor
from protocol.wire.steps import Update
from tests.coordinator.probes import (
    assert_ledger_adds_up,
    entry_of,
    exact_fleet,
    meddle,
    operator,
    queue_run,
)
from tests.support import SPLIT


def queue_rows(fleet, name, rows):
    return withdrawing.withdraw_rows(fleet.devices[name], [Batch("rows", rows, [1] * len(rows))])


def answers(fleet, name):
    return [pending.state for pending in fleet.devices[name].withdrawals.values()]


def fall_silent(fleet, name):
    """It still says hello, but answers no task."""
    fleet.agents[name]._perform = lambda task: None


@pytest.mark.parametrize("order", [list, reversed])
def test_withdrawals_that_were_queued_offline_all_end_in_any_order(hasty, monkeypatch, order):
    fleet = hasty()
    fleet.stop("d0")
    queue_rows(fleet, "d0", SPLIT.devices[0][:600])
    withdrawing.withdraw_device(device := fleet.devices["d0"])
    queued = device.open_withdrawals
    monkeypatch.setattr(device, "open_withdrawals", lambda: list(order(queued())))

    fleet.start("d0")
    fleet.settle()

    removals = [request.removal for request in operator(fleet).requests()]
    assert sorted(removal.request.scope for removal in removals) == ["device", "rows"]
    assert {(r.method, r.after.version) for r in removals} == {("subtract", fleet.model.version)}
    assert (answers(fleet, "d0"), entry_of(fleet, "d0")) == (["deployed"] * 2, None)


def test_a_withdrawal_that_the_operators_removal_overtook_gets_its_receipt(hasty):
    fleet = hasty()
    fleet.stop("d0")
    queue_rows(fleet, "d0", SPLIT.devices[0][:5])
    first = fleet.forget(["d0"]).removal

    fleet.start("d0")
    fleet.settle()

    second = operator(fleet).requests()[1].removal
    assert answers(fleet, "d0") == ["deployed"]
    assert (second.after.digest, second.forgetting_shown) == (first.after.digest, False)


def test_a_devices_row_requests_share_one_model(hasty):
    fleet = hasty()
    for row in range(10):
        queue_rows(fleet, "d0", SPLIT.devices[0][row : row + 1])

    fleet.settle()

    assert answers(fleet, "d0") == ["deployed"] * 10
    assert len(operator(fleet).models()) == 3


def test_a_stream_of_withdrawals_lets_a_run_take_its_turn(hasty):
    fleet = hasty()
    rows = (SPLIT.devices[0][row : row + 1] for row in range(4))

    def withdraw_another(*_):
        for row in itertools.islice(rows, 1):
            queue_rows(fleet, "d0", row)

    fleet.agents["d0"].on_model = withdraw_another
    fleet.ask_to_withdraw("d0", next(rows))
    queue_run(fleet, 1)

    fleet.settle()

    causes = [model.cause for model in operator(fleet).models()]
    assert causes[2:4] == ["request 1", "training run 2"]
    assert answers(fleet, "d0") == ["deployed"] * 4


def test_a_silent_device_does_not_hold_up_another_deletion(hasty):
    fleet = hasty()
    fleet.ask_to_withdraw("d0")
    fall_silent(fleet, "d0")
    operator(fleet).forget(label="Scan", wait=False)

    fleet.settle()

    assert [request.state for request in operator(fleet).requests()] == ["deployed"] * 2
    assert fleet.broker.clock < 60


def test_nor_does_it_on_the_exact_model(tmp_path):
    with closing(exact_fleet(tmp_path)) as fleet:
        for name, rows in zip(("d0", "d1"), SPLIT.devices, strict=False):
            fleet.join(name, rows)
        fleet.train()
        fleet.ask_to_withdraw("d0", SPLIT.devices[0][:1])
        fall_silent(fleet, "d0")

        operator(fleet).forget(devices=["d1"], wait=False)
        while fleet.store.waiting_requests():
            fleet.service.work()

        assert [request.state for request in operator(fleet).requests()] == ["deployed"] * 2
        assert fleet.broker.clock < 60


def test_a_wrecked_retraining_gives_way_to_the_base(hasty):
    fleet = hasty()
    fleet.change_recipe(rounds=3, local_steps=20)
    size = fleet.model.graphs.parameters
    for name in ("d1", "d2"):  # one alone is clipped to the median
        meddle(
            fleet,
            name,
            lambda sent: Update(Tensor.encode(-100 * sent.delta.decode(size), "float32")),
        )

    removal = fleet.forget(["d0"], method="retrain").removal

    base, *_, latest = operator(fleet).models()
    assert (latest.digest, removal.forgetting_shown) == (base.digest, True)
    assert "rows alone was deployed" in removal.notes[0]
    assert_ledger_adds_up(fleet)


@pytest.mark.parametrize("method", ["retrain", "subtract"])
def test_nothing_that_a_device_taught_ships_once_it_is_marked_compromised(hasty, method):
    fleet = hasty()

    def report_d1(update):
        if not fleet.store.members["d1"].revoked:
            operator(fleet).forget(devices=["d1"], compromised=True, wait=False)
        return update

    class Late(Worker):
        def train(self, model, step, *rest):
            update = super().train(model, step, *rest)
            is_last = method == "subtract" or fleet.store.ledger.owners("draft")
            return report_d1(update) if is_last else update

    fleet.stop("d3")
    fleet.start("d3", Late)

    fleet.forget(["d0"], method=method)

    assert [model.cause for model in operator(fleet).models()][2:] == ["request 2", "request 1"]
    assert entry_of(fleet, "d1") is None


def test_a_users_method_is_not_tried_on_rows(hasty):
    mine = {"mine": lambda bench: bench.weights}
    fleet = hasty(methods=METHODS | {"mine": custom("mine", mine["mine"])})
    number = fleet.ask_to_withdraw("d0", SPLIT.devices[0][:5])
    stored = fleet.store.requests[number]
    fleet.store.requests[number] = replace(stored, state="failed")
    with pytest.raises(RescindError, match="cannot serve this request"):
        Coordinator(fleet.store.folder, methods=mine).retry(number, method="mine", wait=False)

    fleet.store.requests[number] = replace(stored, plan=["mine", "subtract"])  # as 0.1.0 let it be
    fleet.settle()

    assert fleet.store.requests[number].removal.method == "subtract"
