"""Sites judge every model, and one that is clearly worse at any of them waits for the operator."""

from contextlib import closing

import numpy as np
import pytest
from prometheus_client import CollectorRegistry

from coordinator import RescindError
from coordinator.audit.gate import rule
from coordinator.data.dataset import write_flows
from coordinator.status.monitoring import _Fleet
from coordinator.store.queries import Evaluation
from coordinator.training.metrics import Predictions
from protocol.model.encoder import Flows
from protocol.model.manifest import Classes
from protocol.wire.steps import Cell, Scores
from tests.coordinator.probes import holders, operator, pieces, restored, scoring
from tests.places import HOST, placed
from tests.support import DATASET, SPLIT

CLASSES = Classes(["Benign", "Scan", "Flood"], [0])
BENIGN, SCAN, FLOOD = range(3)
NO_ROWS = Predictions.paired([], CLASSES)
STEADY = [Cell(label, label, label, 200) for label in range(3)]


def outcome(sites, own=NO_ROWS):
    return rule(*own, dict(enumerate(sites)), is_blank=False).outcome


def drawn(random, recall, lost, gained=0.0):
    """50 rows of a class, of which the new model loses or gains each by chance."""
    before = random.random(50) < recall
    after = np.where(before, random.random(50) >= lost, random.random(50) < gained)
    answers = np.where([before, after], SCAN, FLOOD).T.tolist()
    return [Cell(SCAN, *pair, 1) for pair in answers]


@pytest.mark.parametrize("recall", [0.7, 0.85, 1.0])
def test_halving_one_sites_recall_is_held_and_chance_is_not(recall):
    random = np.random.default_rng(1)

    halved = [outcome([STEADY, drawn(random, recall, 0.5)]) for _ in range(200)]
    shuffled = [outcome([drawn(random, recall, 0.1, 0.3) for _ in range(5)]) for _ in range(100)]

    assert halved.count("held") >= 0.95 * len(halved)
    assert shuffled.count("held") <= 0.05 * len(shuffled)


@pytest.mark.parametrize(
    ("changed", "words"),
    [
        (Cell(SCAN, SCAN, FLOOD, 200), "recall of Scan fell from 100% to 50%"),
        (Cell(BENIGN, BENIGN, SCAN, 40), "false alarms rose from 0% to 17%"),
        (Cell(SCAN, SCAN, BENIGN, 60), "attacks detected fell from 100% to 87%"),
    ],
)
def test_a_hold_names_the_site_and_what_it_lost(changed, words):
    ruling = rule(*NO_ROWS, {"shop": STEADY, "depot": [*STEADY, changed]}, is_blank=False)

    assert (ruling.outcome, ruling.note) == ("held", f"It is clearly worse at depot ({words}).")


def test_it_takes_more_than_one_site_to_overrule_an_objection():
    wrecked = Predictions.paired([*STEADY, Cell(SCAN, SCAN, BENIGN, 500)], CLASSES)
    victim = [Cell(BENIGN, BENIGN, BENIGN, 20), Cell(SCAN, SCAN, BENIGN, 20)]
    praise = [Cell(label, (label + 1) % 3, label, 2000) for label in range(3)]

    assert outcome([victim, praise]) == "held"
    assert outcome([STEADY, praise], wrecked) == outcome([praise], wrecked) == "rejected"
    assert outcome([victim, praise, praise]) == outcome([praise, praise], wrecked) == "released"


def test_a_model_that_no_device_has_taught_gives_way_to_one_that_the_fleet_prefers():
    home = [Cell(SCAN, SCAN, SCAN, 20), Cell(SCAN, SCAN, FLOOD, 20)]
    sites = dict(enumerate([home, *[[*STEADY, Cell(FLOOD, BENIGN, FLOOD, 200)]] * 2]))

    assert rule(*NO_ROWS, sites).outcome == "held"
    assert rule(*NO_ROWS, sites, is_first=True).outcome == "released"
    assert rule(*NO_ROWS, {0: home, 1: sites[1]}, is_first=True).outcome == "held"


def poison(fleet):
    """d0 teaches that the other sites' floods are benign."""
    floods = DATASET.flows[DATASET.flows.labels == "Flood"]
    fleet.add("d1", floods)  # so that it holds enough of them back
    disguised = Flows(floods.numbers + 0.01, floods.words, np.full(len(floods), "Benign", object))
    fleet.add("d0", Flows.concatenate([disguised] * 15))


def held_weights(fleet):
    weights = fleet.store.ledger.resume(f"run {fleet.store.held.run}").total
    return [piece for piece in pieces(weights.tobytes(), 48) if piece.count(0) < 20]


def test_a_poisoned_run_is_held_whatever_the_poisoner_says(forest, tmp_path):
    poison(forest)
    scoring(forest, "d0", lambda: Scores([Cell(n, (n + 1) % 5, n, 2000) for n in range(5)]))
    served = forest.model.digest

    run = forest.train()

    assert run.state == "held"
    assert "recall of Flood fell" in run.note
    assert {device.model().digest for device in forest.devices.values()} == {served}
    status = operator(forest).status()
    worst = status.evaluation.sites[0]
    assert status.held.number == status.evaluation.held_run == run.number
    assert worst.name in run.note
    assert worst.candidate.recalls["Flood"] < worst.in_service.recalls["Flood"] / 2
    operator(forest).report(tmp_path / "report.html")
    assert f"At {worst.name}, " in (tmp_path / "report.html").read_text()

    needles = held_weights(forest)
    assert holders(forest, needles) == ["fleet"]
    assert operator(forest).discard().state == "discarded"
    assert holders(forest, needles) == []
    assert operator(forest).status().evaluation.sites[0].candidate is None
    with pytest.raises(RescindError, match="no model is held: run 2 is discarded"):
        operator(forest).promote()


def test_a_promoted_model_is_the_one_that_the_sites_judged(hasty):
    fleet = hasty()
    served = fleet.model.digest
    run = fleet.train(hold=True)
    judged = operator(fleet).status().evaluation.sites
    assert (run.state, fleet.model.digest) == ("held", served)

    fleet.promote()
    fleet.store.queries.ask(Evaluation())
    fleet.settle()

    now = operator(fleet).evaluate().sites
    assert {s.name: s.in_service for s in now} == {s.name: s.candidate for s in judged}
    assert {device.model().digest for device in fleet.devices.values()} == {fleet.model.digest}
    assert fleet.store.runs[run.number].state == "published"
    assert operator(fleet).rollback().digest == served


def test_scores_are_of_distinct_rows_that_never_trained(forest):
    forest.add("d1", Flows.concatenate([SPLIT.devices[1]] * 3))
    forest.store.queries.ask(Evaluation())
    forest.stop("d2")
    forest.settle()

    found = operator(forest).evaluate()

    held_back = forest.devices["d1"].rows.examples(forest.model.encoder, held_out=True)
    (site,) = (site for site in found.sites if site.name == "d1")
    assert site.rows == len(held_back) == held_back.copies.sum() / 3
    assert list(found.unjudged) == ["d2"]
    assert "BruteForce" in found.thin_classes
    assert found.thin_classes == {n: r for n, r in found.overall.class_rows.items() if r < 20}
    assert f"{found.overall.rows} distinct held-back rows of 3 sites" in found.basis
    registry = CollectorRegistry()
    registry.register(_Fleet(forest.store, list))
    labels = {"site": "d1", "model": "in_service"}
    assert registry.get_sample_value("rescind_site_detected", labels) == site.in_service.detected
    assert registry.get_sample_value("rescind_model_macro_f1") is None


def test_a_liar_delays_a_release_but_no_removal_which_purges_the_held_model(forest):
    scoring(forest, "d3", lambda: Scores([Cell(1, 1, 0, 500)]))
    forest.add("d0", SPLIT.coordinator)
    run = forest.train()
    assert run.state == "held"
    needles = held_weights(forest)

    request = operator(forest).forget(devices=["d0"], wait=False)
    with pytest.raises(RescindError, match="under way"):
        operator(forest).promote()
    forest.settle()

    (report,) = operator(forest).requests()
    (check,) = (check for check in report.removal.checks if check.name == "sites")
    assert report.removal.forgetting_shown
    assert (check.verdict, check.required, check.figures["sites"]) == ("failed", False, 3)
    assert [site.name for site in report.sites if site.losses] == ["d3"]
    assert "d3" not in check.summary
    assert holders(forest, needles) == []
    assert forest.store.runs[run.number].note == f"request {request.number} has purged its model"
    assert not forest.store.database.execute("SELECT 1 FROM scores WHERE site = 'd0'")


def test_a_silent_site_holds_a_removal_up_no_longer_than_a_roll_call(forest):
    forest.stop("d3")
    started = forest.broker.clock

    removal = forest.forget(["d0"]).removal

    assert removal.checks[-1].figures["sites"] == 2
    assert forest.broker.clock - started < 2 * forest.store.recipe.roll_call_seconds


@pytest.mark.parametrize("cells", [[Cell(0, 0, 9, 1)], [Cell(0, 0, 0, 2000), Cell(0, 0, 1, 1)]])
def test_impossible_scores_are_dropped(forest, cells):
    scoring(forest, "d3", lambda: Scores(cells))

    assert forest.train().state == "published"
    assert list(operator(forest).status().evaluation.unjudged) == ["d3"]


def test_a_restore_brings_no_held_model_back(forest, tmp_path):
    digest = forest.model.digest
    forest.add("d0", SPLIT.test)
    forest.train(hold=True)
    operator(forest).backup(tmp_path / "backup")

    with closing(restored(forest, tmp_path / "backup")) as again:
        assert operator(again).status().held is None
        assert again.model.digest == digest


def test_stopping_the_site_that_objected_is_no_way_round_it(forest):
    scoring(forest, "d3", lambda: Scores([Cell(1, 1, 0, 500)]))
    forest.add("d0", SPLIT.coordinator)
    forest.train()
    forest.stop("d3")

    forest.store.queries.ask(Evaluation())
    forest.settle()
    assert [s.name for s in operator(forest).status().evaluation.sites if s.losses] == ["d3"]
    again = forest.train()
    assert again.state == "held"
    assert "not judged at d3 (recall of" in again.note
    assert "It replaced the held run 2." in again.note

    operator(forest).pause("d3")
    assert forest.train().state == "published"


def test_a_run_that_undoes_a_sites_wrong_labels_is_released(forest):
    poison(forest)
    forest.train()
    forest.promote()

    forest.reimage("d0", SPLIT.devices[0])
    run = forest.train(from_scratch=True)

    assert run.state == "published", run.note


def test_whatever_deletes_a_held_model_says_so(forest):
    forest.add("d0", placed(SPLIT.coordinator, HOST))
    forest.train(hold=True)
    fleet = operator(forest)

    erasure = fleet.erase(["10.0.0.1"], dry_run=True)
    removal = fleet.forget(devices=["d1"], dry_run=True)
    pause = fleet.pause("d1")
    forest.train(hold=True)
    run = fleet.train(wait=False)

    for told, held in ((erasure, 2), (removal, 2), (pause, 2), (run, 3)):
        assert f"deletes the held model of run {held}" in told.warnings[-1]
    assert fleet.status().evaluation.sites


def test_kept_attacks_teach_nothing_hold_a_run_and_are_in_a_removals_receipt(forest, tmp_path):
    def marked(flows, label):
        benign = flows[flows.labels == "Benign"]
        benign.numbers[:, :3], benign.labels[:] = (7777, 0.5, 123456), label
        return benign

    forest.join("d4", marked(SPLIT.coordinator, "Flood"))
    forest.train(hold=True)
    forest.promote()
    fleet, digest, flows = operator(forest), forest.model.digest, marked(SPLIT.test, "Flood")
    file = write_flows(tmp_path / "kept.csv", DATASET.schema, flows[:40])
    with pytest.raises(RescindError, match="attack"):
        fleet.add_rows(file, label="Benign", check_only=True)
    assert fleet.add_rows(file, check_only=True).rows == 40
    assert (forest.train().state, forest.model.digest) == ("published", digest)

    forest.add("d0", Flows.concatenate([marked(SPLIT.devices[1], "Benign")] * 30))
    scoring(forest, "d4", lambda: Scores([Cell(0, 0, 0, 1)]))  # so that no site objects
    run = forest.train()
    assert (run.state, "kept attacks, and loses" in run.note) == ("held", True)

    preview = fleet.trial(["d4"]).kept_attacks
    (check,) = (c for c in forest.forget(["d4"]).removal.checks if c.name == "kept attacks")
    assert (check.verdict, check.required) == ("failed", False)
    assert "loses some" in preview
    assert "missed" in [each.kind for each in fleet.status().concerns]
