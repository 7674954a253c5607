"""A device knows where its flows came from, and can take some out without their twins."""

import dataclasses
import gzip
import json
import time
from datetime import datetime, timedelta, timezone
from functools import partial
from unittest.mock import patch

import pytest
from msgspec.structs import replace

from coordinator.demo.datasets import synthetic_dataset
from edge_sdk.common.readers.sources import read
from edge_sdk.store import erasing, withdrawing
from edge_sdk.store.folder import Contact, DeviceStore
from protocol.errors import NotFound, WrongState
from protocol.model.encoder import Flows
from protocol.origins import EPOCH, Clock, microseconds
from protocol.receipts.selector import Found, Selector
from tests.places import HOST, START, holds_address, placed, records
from tests.support import DATASET

ROWS = synthetic_dataset(40, seed=55).flows[:40]
OTHER = "198.51.100.7"
DAY = 86_400


@pytest.fixture
def store(folder):
    """Empty, with a model."""
    store = DeviceStore(folder)
    store.rows.delete_all()
    return store


def selector(*addresses, **period):
    return Selector.of(time.time_ns().to_bytes(16, "big"), addresses, **period)


def search(store, selected):
    return erasing.search(store, selected, store.clock())


def erase(store, selected):
    return erasing.erase(store, selected, store.clock())


def age(store, now):
    """As the agent does, when the coordinator says that it is `now`."""
    store.contacts["contact"] = Contact(0, 0, "", int(now // 3600) + 1)
    store.rows.arrivals.date(now)
    with patch("time.time", lambda: now):
        return withdrawing.withdraw_aged(store, Clock(int(now * 10**6)))


def withdraw(store, flows):
    name = withdrawing.withdraw_rows(store, read(records(flows), DATASET.schema))
    return store.withdrawals[name].withdrawal


def log_of(path, flows):
    rows = records(flows)
    path.write_text("\n".join(",".join(map(str, r)) for r in [rows[0], *map(dict.values, rows)]))
    return path


def training(store):
    return sum(store.rows.counts(len(DATASET.classes.names), training_only=False))


def test_twins_of_two_files_count_apart_and_a_second_reading_adds_none(store, device):
    added = [device.add(records(placed(ROWS, host))).rows for host in (HOST, OTHER, HOST)]

    assert added == [40, 40, 0]
    assert erase(store, selector(HOST)) == Found(40, 0)
    assert (store.rows.total(), search(store, selector(OTHER))) == (40, Found(40, 0))


def test_a_flow_that_lacks_what_it_takes_to_tell_is_not_searched(store, device):
    untimed = placed(ROWS[10:30], HOST, OTHER)
    untimed.origins[:, 0] = 0
    device.add(records(Flows.concatenate([placed(ROWS[:10], HOST), untimed])))
    device.add(records(ROWS[30:]))
    morning = {"since": START, "until": START + timedelta(hours=4)}

    assert search(store, selector(HOST)) == Found(20, 10)
    assert search(store, selector(**morning)) == Found(4, 30)
    assert search(store, selector(HOST, **morning)) == Found(4, 20)


def test_adding_a_file_again_supplies_its_origins(store, device):
    device.add(records(ROWS))

    assert device.add(records(placed(ROWS, HOST, OTHER))).known == 40
    assert search(store, selector(HOST)) == Found(20, 0)


@pytest.mark.parametrize(("keep_out", "later"), [(False, 10), (True, 0)])
def test_erased_flows_stay_out_and_later_ones_only_if_asked(store, device, keep_out, later):
    erase(store, selector(HOST, keep_out=keep_out))
    soon = datetime.now(timezone.utc) + timedelta(hours=1)

    added = device.add(records(placed(ROWS, HOST, OTHER)), again=True)

    assert (added.rows, added.erased) == (20, 20)
    assert device.add(records(placed(ROWS[:10], HOST, start=soon))).rows == later


def test_withdrawing_a_row_leaves_its_twin_from_another_host(store, device):
    device.add(records(placed(ROWS, HOST)) + records(placed(ROWS[:30], OTHER)))

    withdrawal = withdraw(store, placed(ROWS, HOST))

    assert (withdrawal.rows, training(store)) == (40, 30)
    assert store.rows.covered_by(withdrawal.id) == 10  # which wait to help with their removal
    assert withdraw(store, placed(ROWS, HOST)) == withdrawal
    store.wipe_withdrawn(withdrawal.id)
    assert not holds_address(store.folder)
    assert device.add(records(placed(ROWS, HOST))).withdrawn == 40
    assert device.add(records(placed(ROWS, OTHER))).rows == 10
    with pytest.raises(NotFound, match="line 1"):
        withdraw(store, placed(ROWS, "192.0.2.9"))


def test_without_an_origin_on_either_side_a_row_goes_by_its_features(store, device):
    device.add(records(placed(ROWS[:5], HOST)) + records(placed(ROWS[:5], OTHER)))
    device.add(records(ROWS[5:]))

    assert withdraw(store, ROWS[:5]).rows == 10
    assert withdraw(store, placed(ROWS[5:8], HOST)).rows == 3


def test_a_labelled_flow_keeps_its_origin_and_detection_keeps_no_erased_one(
    store, device, tmp_path
):
    log = log_of(tmp_path / "log.csv", placed(ROWS, HOST))
    ids = [each.id for each in device.detect(log, keep_benign=True)]
    for name in DATASET.classes.names[:2]:
        device.label(ids[:3], name)
    assert holds_address(store.folder)

    assert erase(store, selector(HOST)) == Found(3, 0, remembered=37)
    store.scrub()

    assert len(list(device.detect(log, keep_benign=True))) == 40
    assert not holds_address(store.folder)
    with pytest.raises(NotFound):
        device.label(ids[:3], DATASET.classes.names[0])


def test_a_device_that_opts_out_keeps_no_origin(store, device, tmp_path):
    device.add(records(placed(ROWS[:20], HOST)))

    device.limit(origins=False)
    device.add(records(placed(ROWS, HOST)))
    list(device.detect(log_of(tmp_path / "log.csv", placed(ROWS, HOST)), keep_benign=True))

    assert not holds_address(store.folder)
    assert search(store, selector(HOST)) == Found(0, 40)
    with pytest.raises(WrongState, match="knows no addresses"):
        device.withdraw(addresses=[HOST], timeout=0)


def test_flows_are_withdrawn_as_they_age_in_one_request_a_day(store, device):
    now = time.time()
    start = datetime.fromtimestamp(now - 10 * DAY + 1800, timezone.utc)
    device.add(records(placed(ROWS[:30], HOST, start=start)))
    device.add(records(dataclasses.replace(ROWS[30:], origins=None)))
    device.limit(keep_days=10)

    hours = (0, 6, 12, 29, 31, 11 * 24 + 1)
    filed = [age(store, now + 3600 * hour) for hour in hours]

    assert filed == [False, True, False, False, True, True]
    assert [pending.withdrawal.rows for pending in store.all_withdrawals()] == [6, 24, 10]
    assert device.add(records(placed(ROWS, OTHER))).erased == 40


@pytest.mark.parametrize("wrong", [41.0, time.time() - 400 * DAY], ids=["1970", "a year behind"])
def test_rows_that_were_added_under_a_wrong_clock_get_their_full_time(store, device, wrong):
    now, booted = time.time(), placed(ROWS[:5], HOST, start=EPOCH + timedelta(seconds=41))
    device.limit(keep_days=30)
    with patch("time.time", lambda: wrong):
        assert device.add(records(booted) + records(ROWS[5:])).rows == 40
        assert not withdrawing.withdraw_aged(store, Clock(int(now * 10**6)))

    assert [age(store, now + days * DAY) for days in (0, 29, 32)] == [False, False, True]
    assert store.rows.total() == 0


def test_what_detection_remembers_ages_too(store, device, tmp_path):
    now = time.time()
    log = log_of(tmp_path / "log.csv", placed(ROWS[:9], HOST, start=datetime.now(timezone.utc)))
    list(device.detect(log, keep_benign=True))
    device.limit(keep_days=30)

    age(store, now + 29 * DAY)
    assert holds_address(store.folder)
    age(store, now + 31 * DAY)
    assert not holds_address(store.folder)


@pytest.mark.parametrize("ahead", [0, 2], ids=["a right clock", "two hours ahead"])
def test_a_late_search_spares_the_flows_from_after_the_request(store, device, ahead):
    now = datetime.now(timezone.utc).replace(microsecond=0)
    began = now - timedelta(hours=20 - ahead)
    device.add(records(placed(ROWS[:20], HOST, start=began)))
    order = replace(selector(HOST), asked=now - timedelta(hours=7.5))

    found = erasing.erase(store, order, Clock(microseconds(now), ahead * 3600 * 10**6))

    assert (found, store.rows.total()) == (Found(13), 7)


def test_a_flow_from_the_future_goes_and_bars_no_later_one(store, device):
    now = datetime.now(timezone.utc)
    odd = records(placed(ROWS[:2], HOST, start=now + timedelta(days=9000)))
    assert device.add(odd).no_time == 2
    assert search(store, selector(since=START)) == Found(0, 2)

    assert erase(store, selector(HOST)) == Found(2)

    assert device.add(records(placed(ROWS[2:9], HOST, start=now + timedelta(minutes=1)))).rows == 7
    assert device.add(odd).erased == 2


@pytest.mark.parametrize("name", ["eve.json.1", "eve.json.2.gz"])
def test_a_rotated_sensor_log_loses_the_erased_flows_and_nothing_else(store, edge, tmp_path, name):
    def event(source, start):
        flow = {"event_type": "flow", "src_ip": source, "dest_ip": "192.0.2.1"}
        return json.dumps(flow | {"flow": {"start": start.isoformat()}}) + "\n"

    later = datetime.now(timezone.utc) + timedelta(hours=1)
    kept = [event(OTHER, START), event(HOST, later), '{"event_type": "fl']
    opened = partial(gzip.open if name.endswith("gz") else open, tmp_path / name)
    with opened("wt") as log:
        log.writelines([event(HOST, START), *kept])
    erase(store, selector(HOST))

    assert "1 events deleted" in edge("purge", tmp_path / name, "--dir", store.folder).out

    with opened("rt") as log:
        assert list(log) == kept
    table = log_of(tmp_path / "log.csv", placed(ROWS, HOST))
    assert "is no EVE log" in edge("purge", table, "--dir", store.folder).err


def test_the_question_echoes_the_selector_and_a_dry_run_changes_nothing(store, device, edge):
    device.add(records(placed(ROWS, HOST, OTHER)))
    asked = "--address", f"::ffff:{HOST}", "192.0.2.0/24", "--to", "2024-03-04T12:00+02:00"

    done = edge("withdraw", *asked, "--dry-run", "--dir", store.folder)

    assert f"5 flows to or from {HOST}, 192.0.2.0/24, from before 2024-03-04 10:00 UTC" in done.out
    assert (store.rows.total(), store.erasures.values()) == (40, [])
