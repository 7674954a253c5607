"""`status` advises retraining once quick removals can no longer be relied on."""

from coordinator import Coordinator
from coordinator.status import concerns
from coordinator.store.ledger import Drift
from coordinator.unlearning import subtract


def advice(fleet):
    return concerns.status(fleet.store).retraining_advice


def test_rounds_count_until_they_are_undone(fleet, monkeypatch):
    monkeypatch.setattr(subtract, "HORIZON", Drift(rounds=16, removals=1))
    assert not advice(fleet)

    fleet.train(1)
    assert "after 17 rounds and 0 quick removals" in advice(fleet)

    Coordinator(fleet.store.folder).rollback()
    assert not advice(fleet)


def test_quick_removals_count_until_a_retraining(hasty, monkeypatch):
    monkeypatch.setattr(subtract, "HORIZON", Drift(rounds=100, removals=1))
    fleet = hasty()

    assert fleet.forget(["d1"]).removal.method == "subtract"
    assert "1 quick removals" in advice(fleet)

    fleet.forget(["d2"], method="retrain")
    assert fleet.store.ledger.drift == Drift(rounds=fleet.store.config.recipe.rounds)
    assert not advice(fleet)
