"""A live fleet changes its model, and keeps its devices, rows and receipts."""

import pytest

from coordinator import RescindError
from coordinator.training.metrics import predictions_on
from edge_sdk import verify
from edge_sdk.agent.worker import Worker
from tests.coordinator.probes import assert_ledger_adds_up, operator
from tests.support import SPLIT


def installed(fleet):
    return {
        device.model().description.network for device in fleet.devices.values() if device.model()
    }


def test_to_the_forest_and_back(hasty, small_trees, tmp_path):
    fleet = hasty()
    first = fleet.forget(["d0"], method="subtract")
    assert first.removal.canaries

    assert fleet.train(switch_to="forest", hold=True).state == "held"
    assert installed(fleet) == {"edge"}
    fleet.promote()

    assert installed(fleet) == {operator(fleet).status().network} == {"forest"}
    assert predictions_on(fleet.model, SPLIT.test).macro_f1() > 75
    operator(fleet).export(first.number, tmp_path / "bundle", with_model=True)
    assert verify(tmp_path / "bundle", fleet.store.folder / "coordinator.pub").forgetting_shown
    with pytest.raises(RescindError, match="a switch to forest"):
        operator(fleet).rollback()
    again = operator(fleet).retry(first.number, method="retrain", wait=False)
    assert fleet.forget(["d1"]).removal.method == "exact"
    assert fleet.store.requests[again.number].removal.strength == "exact"

    fleet.train(2, switch_to="edge", hold=True)
    fleet.promote()

    assert installed(fleet) == {"edge"}
    assert fleet.store.recipe.rounds == 50
    assert fleet.store.members["d2"].source in fleet.store.ledger.lineage
    assert not fleet.store.database.execute("SELECT 1 FROM sheets")
    assert_ledger_adds_up(fleet)


def test_a_request_that_arrives_during_a_switch_is_met_on_the_new_model(hasty):
    fleet = hasty("joined", withdrawal_method="subtract")

    class Interrupting(Worker):
        def evaluate(self, *arguments):
            if not fleet.store.requests.get(1):
                operator(fleet).forget(devices=["d0"], wait=False)
            return super().evaluate(*arguments)

    fleet.stop("d1")
    fleet.start("d1", Interrupting)

    assert fleet.train(switch_to="exact").state == "published"

    assert fleet.store.requests[1].removal.method == "exact"
    assert fleet.withdraw("d2").removal.method == "exact"


def test_a_switch_that_fails_leaves_the_model_in_service(hasty):
    fleet = hasty()
    digest = fleet.model.digest

    run = fleet.train(switch_to="no-such-model")

    assert (run.state, fleet.model.digest) == ("failed", digest)
    assert "no-such-model" in run.note
    assert fleet.train(1, hold=True).state == "held"


def test_a_switch_that_cannot_work_is_refused_at_once(forest):
    with pytest.raises(RescindError, match="has the model forest already"):
        operator(forest).switch("forest", wait=False)
    with pytest.raises(RescindError, match="needs rows at the coordinator"):
        operator(forest).switch("edge", wait=False)
