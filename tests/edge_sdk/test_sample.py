"""The rolling sample keeps a site current, takes in no attack and hides nothing from erasures."""

from contextlib import closing
from dataclasses import replace
from functools import partial

import pytest

from coordinator import Coordinator
from coordinator.service import schedule
from edge_sdk import Device
from edge_sdk.detection import sampling
from edge_sdk.store import sample
from protocol.errors import InvalidInput
from tests.coordinator.probes import restored
from tests.edge_sdk.test_findings import strange
from tests.edge_sdk.watching import append, watched
from tests.sensors import connections, write_log
from tests.support import SPLIT

PACE = 432.0  # 200 flows a day


def day(number, *kinds, host=""):
    made = connections(200, *kinds or ["Benign"], first=10_000 + 200 * number, pace=PACE)
    return [replace(each, host=host or f"10.0.1.{number}") for each in made]


def first_day():
    """With just enough of the next for it to be admitted, and nothing else."""
    return day(0), day(1)[:10]


@pytest.fixture
def gateway(sensors, tmp_path, monkeypatch):
    """It has no rows. `live(flows)` has its service read those."""
    monkeypatch.setattr(sample, "MOST_ROWS", 300)
    device, log = Device(sensors.devices["new"].folder), write_log(tmp_path / "logs/conn.log", [])

    def live(*days):
        append(log, sorted((each for made in days for each in made), key=lambda c: c.start))
        found = watched(device, log, learn=True)
        sensors.settle()
        return found

    device.live = live
    return device


def counted(fleet, name="new"):
    owned = fleet.store.ledger.statistics_of(
        fleet.store.ledger.draft(), fleet.store.member(name).pseudonym
    )
    return sum(owned.packed.rows) if owned else 0


def erase(fleet, address):
    number = Coordinator(fleet.store.folder).erase([address], wait=False).number
    fleet.settle()
    return fleet.store.requests[number].removal


def test_the_first_day_is_quiet_but_for_known_attacks(gateway, caplog):
    odd = [replace(each, pace=PACE) for each in strange(20, first=10_000)]
    found = gateway.live(day(0), odd, day(0, "Flood", host="10.0.0.66")[:20])
    assert {each.host for each in found} == {"10.0.0.66"}
    assert "An infection from before then will look ordinary" in caplog.text
    assert gateway.status().rows == {}

    gateway.live(day(1)[:20])
    assert 200 < gateway.status().rows["Benign"] <= 220
    later = [replace(each, port=23, host="10.0.0.8", pace=PACE) for each in strange(20, 10_220)]
    tiny = [replace(each, duration=0.0001, packets=(3, 3), sizes=(140, 140)) for each in later]
    assert {each.host for each in gateway.live(tiny)} == {"10.0.0.8"}


def test_no_alert_no_silenced_flow_and_no_flow_of_a_suspect_is_taken(gateway):
    gateway.silence("10.0.0.50")
    suspect = [*day(0, host="10.0.0.66")[:100], *day(0, "Scan", host="10.0.0.66")[100:120]]
    gateway.live(day(0), day(0, host="10.0.0.50"), suspect, day(0, "Scan", host="10.0.0.3")[:1])
    gateway.live(day(1))
    assert gateway.search(["10.0.1.0"]).flows > 150
    assert gateway.search(["10.0.0.0/24"]).flows == 0


def test_a_busy_hour_gives_few_flows_and_among_them_its_rare_services(gateway):
    busy = connections(5000, "Benign", first=10_000 * 432 * 2, pace=0.5)
    rare = [replace(each, host="10.0.0.123") for each in busy[1000::1000]]
    gateway.live(busy, rare, day(0)[20::8], day(1)[:20])
    assert gateway.search(["10.0.0.7"]).flows <= sampling._AN_HOUR_AT_FIRST
    assert gateway.search(["10.0.0.123"]).flows == len(rare)


def test_rows_roll_out_without_a_request_and_stay_searchable_while_the_model_holds_them(
    sensors, gateway
):
    gateway.live(*first_day())
    assert sensors.train().state == "published"
    before = counted(sensors)
    gateway.live(*map(day, range(2, 7)))
    assert gateway.status().sampled == 300
    assert sensors.store.requests.values() == []
    assert schedule._has_new_rows(sensors.store.member("new"))

    assert erase(sensors, "10.0.1.4").erased.found.flows > 0  # which the model never held
    assert counted(sensors) == before
    removal = erase(sensors, "10.0.1.0")
    assert removal.erased.found.flows > 0.85 * before
    assert (removal.is_complete, counted(sensors)) == (True, 0)


def test_the_store_stays_bounded_and_the_model_follows_it(sensors, gateway):
    store, sizes = sensors.devices["new"], []
    for week in range(7):
        gateway.live(*map(day, range(3 * week, 3 * week + 3)))
        assert sensors.train().state == "published"
        assert counted(sensors) == store.rows.counts(3, training_only=True)[0]
        sizes.append(store.database.execute("SELECT count(*) FROM rows")[0][0])
    assert max(sizes) <= 4 * 300
    assert gateway.search(["10.0.1.0"]).flows == 0
    assert sensors.store.member("new").lost_rows_in is None


def test_a_rollback_returns_to_rows_that_can_still_be_erased(sensors, gateway):
    for days in (first_day(), map(day, range(2, 7))):
        gateway.live(*days)
        sensors.train()
    Coordinator(sensors.store.folder).rollback()
    sensors.settle()
    assert counted(sensors) > 100
    erase(sensors, "10.0.1.0")
    assert counted(sensors) == 0


def test_a_backup_from_before_rows_were_dropped_gives_no_false_certificate(
    sensors, gateway, tmp_path
):
    for week in range(6):
        gateway.live(*map(day, range(3 * week, 3 * week + 3)))
        sensors.train()
        if not week:
            Coordinator(sensors.store.folder).backup(tmp_path / "backup")
    with closing(restored(sensors, tmp_path / "backup")) as fleet:
        fleet.settle()
        assert counted(fleet) > 100
        assert erase(fleet, "10.0.1.0").erased.forgetful == 1
        assert counted(fleet) == 0


def test_labelled_rows_are_kept_longest_and_the_limit_is_announced(edge, gateway, tmp_path):
    gateway.limit(rows=250)
    gateway.live(day(0), day(1))
    add = partial(edge, "add", "--class", "Scan", "--dir", gateway._folder)
    added = add(write_log(tmp_path / "scans.log", connections(230, "Scan")))
    assert "holds 230 of the 250 labelled rows" in added.err
    gateway.live(*map(day, range(2, 5)))
    status = gateway.status()
    assert (status.rows["Scan"], status.sampled, len(status.warnings)) == (230, 20, 1)
    with pytest.raises(InvalidInput, match="may store 250"):
        gateway.add(write_log(tmp_path / "more.log", connections(30, "Flood")), label="Flood")


def test_a_sampled_flow_gives_way_to_a_label_unasked(gateway, tmp_path):
    gateway.live(*first_day())
    before = gateway.status().rows["Benign"]
    assert gateway.add(write_log(tmp_path / "bad.log", day(0)[:50]), label="Flood").relabelled == 0
    assert gateway.status().rows == {"Benign": before - 50, "Flood": 50}


def test_nothing_rolls_out_of_a_network(fleet, tmp_path, monkeypatch):
    monkeypatch.setattr(sample, "MOST_ROWS", 100)
    store, flows = fleet.devices["d0"], SPLIT.test
    sample.admit(store, [flows[:100]], fleet.model.classes)
    fleet.train(rounds=1)
    before = store.rows.total()
    sample.admit(store, [flows[100:300]], fleet.model.classes)
    assert store.rows.total() == before
