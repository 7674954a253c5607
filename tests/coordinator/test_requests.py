"""A deletion request's life: its states, its failures and restarts on the way."""

from typing import get_args

import numpy as np
import pytest

from benchmarks.simulator import Simulator
from coordinator.status import concerns
from coordinator.store.records import TRANSITIONS, Request, RequestState
from coordinator.unlearning.registry import METHODS
from protocol.errors import RescindError
from protocol.receipts import receipt
from protocol.transport.memory import Faults
from tests.coordinator.probes import assert_ledger_adds_up, entry_of, replacing
from tests.support import SPLIT

STATES = [*get_args(RequestState), "shipping"]


def reachable(start, avoiding=None):
    found, frontier = set(), {start}
    while frontier:
        frontier = set().union(*(TRANSITIONS[state] for state in frontier)) - found - {avoiding}
        found |= frontier
    return found


def test_every_unmet_request_can_still_be_deployed():
    assert set(TRANSITIONS) == set(STATES)
    assert [state for state in STATES if "deployed" not in reachable(state)] == ["deployed"]
    assert reachable("deployed") == set()


@pytest.mark.parametrize("stage", ["scheduled", "unlearning", "auditing", "shipping"])
def test_no_request_is_deployed_without_passing_each_stage(stage):
    assert "deployed" not in reachable("received", avoiding=stage)


def test_a_move_outside_the_table_is_refused():
    request = Request(None, ["d0"], [], ["retrain"])

    with pytest.raises(ValueError, match="from received to deployed"):
        request.move("deployed")
    assert request.state == "received"


def test_a_failed_request_keeps_the_model_bars_the_data_and_can_be_retried(hasty):
    def retrain_once_mended(job, env):
        if not mended:
            raise RescindError("out of order")
        return METHODS["retrain"].run(job, env)

    fleet, mended = hasty(methods=replacing("retrain", retrain_once_mended)), False
    model, entry = fleet.model.digest, entry_of(fleet, "d0")

    request = fleet.forget(["d0"], method="retrain")

    assert (request.state, request.receipt, fleet.model.digest) == ("failed", b"", model)
    assert "out of order" in request.activity
    assert concerns.status(fleet.store).unmet_requests == [request.number]

    assert fleet.train(1).state == "published"
    np.testing.assert_array_equal(entry_of(fleet, "d0"), entry)

    mended = True
    with pytest.raises(RescindError, match="asks for an exact removal"):
        fleet.intake.retry(request.number, "subtract")
    fleet.intake.retry(request.number, "auto")
    fleet.settle()
    assert fleet.store.requests[request.number].removal.method == "retrain"
    assert entry_of(fleet, "d0") is None
    with pytest.raises(RescindError, match="only a failed one"):
        fleet.intake.retry(request.number, "auto")


def test_a_device_that_never_trained_is_removed_without_changing_the_weights(simulate):
    fleet = simulate("joined")
    weights = fleet.model.weights

    removal = fleet.forget(["d0"]).removal

    assert (removal.strength, removal.forgetting_shown) == ("exact", True)
    np.testing.assert_array_equal(fleet.model.weights, weights)
    with pytest.raises(RescindError, match="covered by request 1"):
        fleet.forget(["d0"])


def test_device_requests_share_a_model_but_a_class_request_goes_alone(hasty):
    fleet, options = hasty(), {"method": "retrain", "strict": False}
    fleet.intake.forget_devices(["d0"], compromised=False, **options)
    fleet.intake.forget_class("Scan", **options)
    fleet.intake.forget_devices(["d1"], compromised=False, **options)

    fleet.settle()

    versions = [str(request.removal.after.version) for request in fleet.store.requests.values()]
    assert versions == ["1.3", "1.4", "1.3"]


def test_withdrawals_that_are_each_refused_share_the_next_method(hasty):
    def refuse(job, env):
        raise RescindError("no")

    fleet = hasty(methods=replacing("arfu", refuse))
    numbers = [fleet.ask_to_withdraw(name) for name in ("d0", "d1")]

    fleet.settle()

    removals = [fleet.store.requests[number].removal for number in numbers]
    assert [removal.escalations[0].refusal for removal in removals] == ["no", "no"]
    assert removals[0].after == removals[1].after


def test_a_restart_between_commit_and_receipt_still_issues_the_receipt(hasty):
    fleet = hasty()
    number = fleet.intake.forget_devices(["d0"], method="retrain", compromised=False, strict=False)
    while not fleet.store.requests[number].removal:
        fleet.service.work()
    committed, key = fleet.model.digest, fleet.store.identity.public.signing
    assert fleet.store.requests[number].stage == "shipping"
    fleet.close()

    restarted = Simulator(fleet.folder, seed=2)
    restarted.settle()

    for folder in ("fleet", "devices/d0"):
        issued = (fleet.folder / folder / "receipts" / "request-1.json").read_bytes()
        assert receipt.verify(issued, key).after.digest == committed
    assert restarted.model.digest == committed
    restarted.close()


@pytest.mark.parametrize("rows", [None, SPLIT.devices[0][:50]], ids=["device", "rows"])
def test_a_withdrawal_survives_lost_repeated_and_reordered_packets(hasty, rows):
    fleet = hasty(faults=Faults(drop=0.1, repeat=0.2, reorder=0.2))
    held = fleet.devices["d0"].rows.total()

    request = fleet.withdraw("d0", rows)

    assert [r.state for r in fleet.store.requests.values()] == ["deployed"]
    assert request.asked.consent.key == fleet.devices["d0"].identity.public.signing
    assert (fleet.folder / "devices/d0/receipts/request-1.json").read_bytes() == request.receipt
    assert fleet.devices["d0"].rows.total() == (0 if rows is None else held - len(rows))
    assert fleet.devices["d1"].model().digest == fleet.model.digest
    assert_ledger_adds_up(fleet)


def test_a_devices_own_withdrawal_is_in_the_change_log_once(hasty):
    request = (fleet := hasty()).withdraw("d0")

    logged = [(c.author.name, c.author.by, c.request) for c in fleet.store.changes.latest(0, 9)]
    assert logged == [("d0", "device", request.number)]
