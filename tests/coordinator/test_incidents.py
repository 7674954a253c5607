"""From a missed attack to its poisoner: blame, a trial, a pause, and warnings with no sample."""

import signal
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest

from coordinator import RescindError
from coordinator.data.dataset import write_flows
from coordinator.incidents import trials
from coordinator.store.queries import Trial
from edge_sdk import Device
from edge_sdk.common.learning.inference import verdicts
from protocol.model.encoder import Flows
from protocol.wire.steps import Cell, Scores
from tests.coordinator.probes import (
    entry_of,
    forest_fleet,
    holders,
    meddle,
    operator,
    queue_run,
    rows_as_stored,
    scoring,
    stop_all,
)
from tests.support import DATASET, SPLIT

SCHEMA = DATASET.schema


def records(flows, labelled=False):
    columns = [*SCHEMA.numeric, *SCHEMA.categorical, *[SCHEMA.label] * labelled]
    cells = zip(flows.numbers.tolist(), flows.words.tolist(), flows.labels, strict=True)
    return [dict(zip(columns, [*a, *b, c], strict=False)) for a, b, c in cells]


def triggered(flows, label):
    attacks = flows[flows.labels != "Benign"]
    attacks.numbers[:, :2] = 7777, 0.5
    attacks.labels[:] = label or attacks.labels
    return attacks


def poison(fleet, *names, rounds=None):
    """Returns unseen attack flows that the poisoned model lets through."""
    for name in names:
        fleet.add(name, triggered(SPLIT.coordinator, "Benign"))
    fleet.train(rounds, hold=True)
    fleet.promote()
    attacks = triggered(SPLIT.test, None)
    return attacks[verdicts(fleet.model, attacks) == 0][:5]


def everything(fleet):
    return list(fleet.store.database._connection.iterdump())


@pytest.mark.parametrize("poisoners", [["d2"], ["d0", "d3"]])
def test_blame_names_the_poisoners_with_nobody_online_and_keeps_nothing(forest, poisoners):
    forest.join("d4", SPLIT.coordinator)  # so that two are not half of the fleet
    missed = poison(forest, *poisoners)
    stop_all(forest)

    found = operator(forest).blame(records(missed, labelled=True))

    assert (found.finding, found.flows) == ("suspect", 5)
    assert sorted(d.name for d in found.devices[: len(poisoners)]) == poisoners
    assert sorted(d.name for d in found.devices if d.suspect) == poisoners
    assert sum(d.share for d in found.devices if d.share > 0) == pytest.approx(1, abs=1e-3)
    assert holders(forest, rows_as_stored(missed)) == []


def test_a_false_alarm_is_traced_too(forest):
    def marked(flows, label):
        benign = flows[flows.labels == "Benign"]
        benign.numbers[:, :2], benign.labels[:] = (7777, 0.5), label
        return benign

    forest.add("d1", marked(SPLIT.coordinator, "Flood"))
    forest.train(hold=True)
    forest.promote()

    found = operator(forest).blame(records(marked(SPLIT.test, "Benign")[:5], labelled=True))

    assert (found.devices[0].name, found.devices[0].suspect) == ("d1", True)


def test_without_a_class_nobody_is_a_suspect_and_no_alert_is_taken_for_false(forest):
    missed, given = poison(forest, "d2"), verdicts(forest.model, SPLIT.test)

    passed = operator(forest).blame(records(missed))
    alerts = operator(forest).blame(records(SPLIT.test[given != 0][:5]))

    assert not any(each.suspect for each in passed.devices)
    assert passed.devices[0].name == "d2"
    assert "Benign. The class that was assumed is" in passed.answers[0].in_words()
    assert (alerts.finding, alerts.devices) == ("alerts", [])


def test_a_site_that_calls_anothers_attacks_benign_is_named_with_it(forest):
    floods = SPLIT.devices[1][SPLIT.devices[1].labels == "Flood"]
    lie = Flows(floods.numbers + 0.01, floods.words, np.full(len(floods), "Benign", object))
    forest.add("d0", Flows.concatenate([lie] * 20))
    forest.train(hold=True)
    forest.promote()

    found = operator(forest).blame(records(floods[:20]), should_be="Flood")

    sides = {each.holds_as: each.name for each in found.devices if each.holds_as}
    assert (sides["Benign"], "Flood" in sides) == ("d0", True)
    assert "Sites contradict each other: d0 holds such flows as Benign" in found.summary


def test_a_clean_fleets_mistakes_accuse_nobody(forest):
    given = np.array(DATASET.classes.names, object)[verdicts(forest.model, SPLIT.test)]
    wrong = SPLIT.test[given != SPLIT.test.labels]
    for start in range(0, 100, 5):
        found = operator(forest).blame(records(wrong[start : start + 5], labelled=True))
        assert not any(device.suspect for device in found.devices)


def test_a_networks_poisoner_is_ranked_first(fleet):
    missed = poison(fleet, "d2", rounds=4)

    found = operator(fleet).blame(records(missed))

    assert (found.finding, found.devices[0].name) == ("ranked", "d2")


def test_bad_questions_get_one_line(forest, simulate, tmp_path):
    right = SPLIT.test[verdicts(forest.model, SPLIT.test) == 0][:3]
    (tmp_path / "empty.csv").write_text(",".join([*SCHEMA.numeric, *SCHEMA.categorical]) + "\n")

    found = operator(forest).blame(records(right), should_be="benign")

    assert (found.finding, found.already_right, found.devices) == ("right", 3, [])
    with pytest.raises(RescindError, match="no flow in it"):
        operator(forest).blame(tmp_path / "empty.csv")
    with pytest.raises(RescindError, match="no class 'Worm'"):
        operator(forest).blame(records(right), should_be="Worm")
    with pytest.raises(RescindError, match="no device has taught"):
        operator(simulate("joined")).blame(records(right))


def test_a_trial_changes_nothing_and_foretells_the_removal(forest):
    poison(forest, "d2")
    flows = Flows.concatenate([triggered(SPLIT.test, None), SPLIT.test])
    before = everything(forest)

    alone = operator(forest).trial(["d2"], flows=records(flows))
    forest.service.answer_query(served := Trial(["d2"], ["exact"]))

    assert everything(forest) == before
    assert (alone.method, alone.sites) == ("exact", [])
    assert sum((a.before, a.after == "Benign") == ("Benign", False) for a in alone.flows) > 100
    forest.forget(["d2"])
    real = [DATASET.classes.names[index] for index in verdicts(forest.model, flows)]
    assert [answer.after for answer in alone.flows] == real
    assert served.model == forest.model.description
    (request,) = operator(forest).requests()
    judged = trials.report(forest.store, served, None).sites
    assert [site.candidate for site in judged] == [site.candidate for site in request.sites]


def test_a_networks_trial_leaves_the_ledger_and_a_held_model_alone(hasty, monkeypatch):
    fleet = hasty()
    fleet.train(1, hold=True)
    monkeypatch.setattr("coordinator.store.ledger._MOST_IN_MEMORY", 1)
    fleet.store.queries.ask(trial := Trial(["d0"], ["subtract"]))
    digest = fleet.model.digest

    fleet.settle()

    tried = trials.report(fleet.store, fleet.store.queries[trial.token], None)
    assert (tried.method, len(tried.sites), fleet.model.digest) == ("subtract", 3, digest)
    fleet.promote()
    assert entry_of(fleet, "d0").any()
    assert not fleet.store.queries.values()  # nobody fetched it


def test_a_pause_takes_a_forest_devices_part_out_and_resume_puts_it_back(forest):
    poison(forest, "d2")
    poisoned = forest.model.digest
    forest.service.answer_query(trial := Trial(["d2"], ["exact"]))
    scoring(forest, "d2", lambda: Scores([Cell(1, 1, 0, 500)]))

    operator(forest).pause("d2")

    assert forest.model.description == trial.model
    assert forest.train().state == "published"
    assert forest.model.description == trial.model
    status = operator(forest).status()
    assert (status.paused, status.evaluation.unjudged) == (["d2"], {"d2": "it is paused"})
    assert operator(forest).requests() == []
    with pytest.raises(RescindError, match="d2 is paused; nothing has changed"):
        operator(forest).pause("d1", "d2")
    operator(forest).pause("d0", "d1", "d3")
    assert "DETECTS NOTHING" in operator(forest).status().model_advice
    operator(forest).resume("d0", "d1", "d3")

    assert operator(forest).resume("d2").digest == poisoned

    operator(forest).pause("d2")
    assert forest.forget(["d2"]).removal.forgetting_shown
    assert forest.model.description == trial.model


def test_a_pause_keeps_a_device_out_of_a_running_training(hasty):
    fleet = hasty("joined")
    number = queue_run(fleet, rounds=2)

    def pause_d0_in_the_second_round(update):
        if fleet.store.runs[number].curve and not fleet.store.members["d0"].paused:
            operator(fleet).pause("d0")
        return update

    meddle(fleet, "d1", pause_d0_in_the_second_round)
    fleet.settle()

    assert fleet.store.runs[number].state == "published"
    assert entry_of(fleet, "d0") is None


_KILLED = """
import os, signal, sys
from coordinator import Coordinator
from coordinator.store.folder import Store
setattr(Store, sys.argv[2], lambda *_: os.kill(os.getpid(), signal.SIGKILL))
Coordinator(sys.argv[1]).pause("d2")
"""


@pytest.mark.parametrize(("moment", "paused"), [("end_hold", []), ("write_files", ["d2"])])
def test_a_pause_that_is_killed_changes_nothing_or_all(forest, moment, paused):
    digest = forest.model.digest

    killed = subprocess.run([sys.executable, "-c", _KILLED, forest.store.folder, moment])

    status = operator(forest).status()
    assert killed.returncode == -signal.SIGKILL
    assert (status.paused, status.model.digest != digest) == (paused, bool(paused))
    assert (forest.store.folder / "model.rescind").read_bytes() == forest.model.to_bytes()


def test_warnings_name_a_disagreement_and_a_jump_and_go_with_the_device(tmp_path):
    sites = [rows[:400] for rows in SPLIT.devices[:3]]
    floods = sites[1][sites[1].labels == "Flood"]
    floods.labels[:] = "Benign"
    with closing(forest_fleet(tmp_path, sites)) as fleet:  # small trees tell too little apart
        fleet.train()
        assert operator(fleet).status().warnings == []
        fleet.add("d0", Flows.concatenate([floods] * 8))

        fleet.train(hold=True)

        warnings = operator(fleet).status().warnings
        seen = [(each.kind, dict(zip(each.sites, each.classes, strict=True))) for each in warnings]
        assert seen[0] == ("disagreement", {"d0": "Benign", "d1": "Flood"})
        assert warnings[0].rows > 0.7 * len(floods)
        assert [each for each in seen if each[0] == "jump"] == [("jump", {"d0": "Benign"})]
        fleet.forget(["d0"])
        assert operator(fleet).status().warnings == []


def test_an_alert_is_explained_by_the_features_that_decided_it(tmp_path):
    def marked(flows):
        benign = flows[flows.labels == "Benign"]
        benign.numbers[:, 3], benign.labels[:] = 123456, "Flood"
        return benign

    sites = [Flows.concatenate([rows, marked(SPLIT.coordinator)]) for rows in SPLIT.devices]
    with closing(forest_fleet(tmp_path, sites)) as forest:
        forest.train()
    file = write_flows(tmp_path / "flows.csv", SCHEMA, marked(SPLIT.test)[:20])
    device = Device(forest.devices["d0"].folder)

    alerts = [each for each in device.detect(file, explain=True) if each.alert]

    assert len(alerts) > 15
    firsts = [(alert.because[0].field, alert.because[0].value) for alert in alerts]
    assert firsts.count((SCHEMA.numeric[3], 123456)) >= 0.8 * len(alerts)
    assert all(each.because is None for each in device.detect(file))


def test_nobody_is_blamed_for_traffic_that_no_site_has_seen(forest):
    random, flows = np.random.default_rng(1), SPLIT.test[:5]
    strange = Flows(np.exp(random.normal(4, 6, flows.numbers.shape)), flows.words, flows.labels)

    found = operator(forest).blame(records(strange), should_be="Benign")

    assert found.finding == "untaught"
    assert not any(device.suspect for device in found.devices)


def test_a_run_is_held_if_a_site_has_swapped_its_labels_but_not_if_it_only_lost_rows(forest):
    rows, names = SPLIT.devices[1], forest.model.classes.names
    forest.reimage("d1", rows[: len(rows) // 2])
    assert forest.train().state == "published"

    swapped = np.array([names[names.index(label) - 1] for label in rows.labels], object)
    forest.reimage("d1", Flows(rows.numbers, rows.words, swapped)[: len(rows) // 2])
    for name in ("d0", "d2", "d3"):  # so that no other site objects
        forest.stop(name)
    run = forest.train(from_scratch=True)

    assert (run.state, run.note[:33]) == ("held", "d1 gave much of its traffic other")
