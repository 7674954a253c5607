"""What goes on with nobody at the keys: a schedule, a budget kept at the sites, alert counts."""

from datetime import timedelta

import numpy as np
import pytest
from msgspec.structs import replace

from coordinator import RescindError
from coordinator.data.dataset import write_flows
from coordinator.demo.datasets import synthetic_dataset
from coordinator.service import amendments
from coordinator.status import monitoring
from coordinator.store.queries import Calibration
from coordinator.store.records import now
from coordinator.training.calibration import threshold_for
from edge_sdk import Device
from edge_sdk.common.learning.inference import verdicts
from protocol.wire.steps import SCORE_EDGES
from tests.coordinator.probes import operator, stop_all
from tests.support import DATASET, SPLIT

MORE = synthetic_dataset(6000, seed=7).flows


def next_turn(fleet, late=timedelta()):
    fleet.store.schedule = replace(fleet.store.schedule, due=now() - late)
    fleet.settle()
    return operator(fleet).status().schedule


def test_a_schedule_trains_only_when_it_is_due_and_there_are_new_rows(forest):
    assert operator(forest).schedule("24h").every_seconds == 86_400
    forest.add("d0", MORE[:100])
    forest.settle()
    assert len(forest.store.runs) == 1

    turn = next_turn(forest, late=timedelta(hours=50))
    assert (turn.note, forest.store.runs[2].state) == ("it started run 2", "published")
    assert timedelta(hours=21) < turn.due - now() <= timedelta(hours=22)
    assert next_turn(forest).note == "skipped, since there were no new rows"

    forest.train(hold=True)
    forest.add("d1", MORE[100:200])
    assert next_turn(forest).note == "skipped, since run 3 awaits the person who asked for it"
    operator(forest).discard()
    stop_all(forest)
    assert next_turn(forest).note == "skipped, since too few devices were online"

    assert operator(forest).schedule(None) is None
    assert len(forest.store.runs) == 3


@pytest.mark.parametrize("period", ["", "24", "0h", "-1d", "1.5h", "2y", "400d", "999999999w"])
def test_a_period_that_is_none_is_refused(forest, period):
    operator(forest).schedule(" 7 Days ")
    with pytest.raises(RescindError, match="period"):
        operator(forest).schedule(period)
    assert forest.store.schedule.seconds == 7 * 86_400


def keep_at_sites(fleet, percent):
    fleet.service.answer_query(sites := Calibration(percent))
    amendments.set_budget(fleet.store, percent, sites)
    fleet.settle()


def alarms_on_held_back(fleet, names):
    pages = (p for n in names for p in fleet.devices[n].rows.sample(0, 2000, held_out=True))
    return 100 * np.mean(np.concatenate([verdicts(fleet.model, page) for page in pages]) != 0)


def test_the_sites_rows_keep_a_budget_through_runs_and_removals(forest):
    for number in range(4):
        forest.add(f"d{number}", MORE[number::4])
    forest.train()
    with pytest.raises(RescindError, match="serve the fleet so that the sites' rows can be used"):
        operator(forest).limit_false_alarms(10)
    with pytest.raises(RescindError, match="benign rows that the sites hold back"):
        keep_at_sites(forest, 0.001)

    assert alarms_on_held_back(forest, forest.devices) < 20
    keep_at_sites(forest, 30)
    first = forest.model.description.threshold
    assert 27 < alarms_on_held_back(forest, forest.devices) <= 30

    forest.forget(["d3"])
    assert forest.model.description.threshold != first
    assert 27 < alarms_on_held_back(forest, ["d0", "d1", "d2"]) <= 30
    assert first not in forest.store.site_thresholds.values()

    stop_all(forest)
    forest.forget(["d2"])
    assert operator(forest).status().budget_is_unkept
    for name in ("d0", "d1"):
        forest.start(name)
    forest.train(hold=True)
    forest.promote()
    assert 27 < alarms_on_held_back(forest, ["d0", "d1"]) <= 30


def test_no_one_site_can_switch_the_alerts_off():
    sites = np.zeros((4, len(SCORE_EDGES)), np.int64)
    sites[:3, 100:300], sites[3, -1] = 5, 2000

    assert threshold_for(sites[:3], 1) == SCORE_EDGES[298]
    assert threshold_for(sites, 1) == SCORE_EDGES[299]


def test_alert_counts_come_only_by_choice_and_go_with_their_data(forest, tmp_path):
    write_flows(tmp_path / "seen.csv", DATASET.schema, SPLIT.test[:200])
    fleet, devices = operator(forest), {n: Device(d.folder) for n, d in forest.devices.items()}

    def totals():
        forest.service.idle(301)
        return {(each.site, each.label) for each in fleet.alerts()}

    for name, device in devices.items():
        device.limit(share_alerts=name != "d0")
        raised = [found for found in device.detect(tmp_path / "seen.csv") if found.alert]
    assert {site for site, _ in totals()} == {"d1", "d2", "d3"}
    assert sum(each.alerts for each in fleet.alerts() if each.site == "d3") == len(raised)
    assert b'rescind_site_alerts{class="Scan",hour="this",site="d1"}' in monitoring.metrics(
        forest.store, list, 1
    )

    devices["d1"].limit(share_alerts=False)
    forest.stop("d2")
    forest.forget(["d2"])
    assert {site for site, _ in totals()} == {"d3"}
    forest.stop("d3")
    forest.forget_class("Scan")
    assert ("d3", "Scan") not in totals()
