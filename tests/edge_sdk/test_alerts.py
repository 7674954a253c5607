"""Alerts that a person can use: named, folded, and silenced by a label."""

import json
import threading
from contextlib import closing
from datetime import timedelta

import numpy as np
import pytest

from edge_sdk import Device, RescindError
from edge_sdk.detection import following, grouping
from edge_sdk.store import erasing
from protocol.origins import Clock
from protocol.receipts.selector import Selector
from tests.places import HOST, SERVER, START, holds_address, records
from tests.support import SPLIT

SCANS = SPLIT.test[SPLIT.test.labels == "Scan"]


@pytest.fixture
def scans(device):
    """Records that raise an alert of one class."""
    given = records(SCANS[:60])
    found = device.score(given, remember=False)
    return [record for record, each in zip(given, found, strict=True) if each.label == "Scan"]


@pytest.fixture
def log(tmp_path, monkeypatch):
    """log(records) appends to a file, and returns its path."""
    monkeypatch.setattr(following, "_POLL_SECONDS", 0.005)

    def append(rows, path=tmp_path / "flows.csv"):
        lines = [*([] if path.exists() else [rows[0]]), *map(dict.values, rows)]
        with path.open("a") as file:
            file.writelines(",".join(map(str, line)) + "\n" for line in lines)
        return path

    return append


def seen(record, second=0, source=HOST, port=23):
    time = (START + timedelta(seconds=second)).isoformat()
    return record | {"time": time, "src_ip": source, "dest_ip": SERVER, "dest_port": port}


def lines(result):
    return list(map(json.loads, result.out.splitlines()))


def test_repeats_are_one_line_with_a_count_and_the_device(edge, folder, scans, log):
    repeats = [seen(scans[n % 2], n / 10) for n in range(437)]
    others = [seen(scans[0], port=80), seen(scans[0], source="192.0.2.1"), seen(scans[0], 60)]
    file = log([*repeats, *others])

    plain = lines(edge("detect", file, "--dir", folder))
    first, *rest = lines(edge("detect", file, "--group", 60, "--dir", folder))

    assert [each["device"] for each in plain] == ["d0"] * 440
    ids = [each["id"] for each in plain[:2]]
    assert first == plain[0] | {"count": 437, "last_time": repeats[-1]["time"], "ids": ids}
    assert rest == [each | {"count": 1} for each in plain[437:]]


def test_no_alert_is_lost_however_many_groups_are_open(device, scans, log, monkeypatch):
    monkeypatch.setattr(grouping, "MOST_OPEN", 4)
    random = np.random.default_rng(0)
    file = log([seen(scans[0], random.uniform(0, 30), port=random.integers(9)) for _ in range(600)])

    found = list(device.detect(file, group=10))

    assert sum(each.count for each in found) == 600 > len(found)


def test_without_addresses_only_equal_flows_are_repeats(device, scans, log):
    found = device.detect(log([scans[0], scans[1], scans[0]]), group=5)
    assert [(each.line, each.count) for each in found] == [(2, 2), (3, 1)]


@pytest.mark.parametrize("seconds", ["0", "-1", "nan", "inf"])
def test_a_group_needs_a_sound_length(edge, folder, scans, log, seconds):
    assert "a group lasts" in edge("detect", log(scans), f"--group={seconds}", "--dir", folder).err


def test_a_followed_group_comes_out_though_the_log_is_quiet(device, scans, log):
    with closing(device.follow(log([seen(scans[0])] * 3), threading.Event(), group=0.1)) as found:
        assert next(found).count == 3


def test_an_open_group_is_repeated_after_a_crash_and_reported_at_a_stop(folder, scans, log):
    benign = seen(records(SPLIT.test[SPLIT.test.labels == "Benign"][:1])[0])
    file, stop = log([seen(scans[0]), seen(scans[0]), benign]), threading.Event()
    with closing(Device(folder).follow(file, stop, group=600)) as crashing:
        assert not next(crashing).alert
        log([benign])
        assert not next(crashing).alert  # by now it would have saved its place

    def counts():
        stop, found = threading.Event(), []
        for each in Device(folder).follow(file, stop, group=600):
            found.append(each.count)
            stop.set()
        return found

    assert counts() == [None, None, 2]
    log([benign])
    assert counts() == [None]


def test_a_benign_label_silences_a_running_follower_and_another_revives_it(folder, scans, log):
    with closing(Device(folder).follow(log(scans[:1]), threading.Event(), explain=True)) as found:
        first = next(found)
        Device(folder).label([first.id], "Benign")
        log(scans[:2])
        silenced, other = next(found), next(found)
        Device(folder).label([first.id], "Flood")
        log(scans[:1])

        assert (silenced.alert, silenced.label, silenced.labelled) == (False, "Benign", True)
        assert first.alert
        assert other.alert
        assert next(found).alert


def test_an_erasure_leaves_nothing_of_the_address_nor_of_its_label(device, folder, scans, log):
    device.limit(share_alerts=True)
    stop = threading.Event()
    for _ in device.follow(log([seen(record) for record in scans]), stop, group=0.05):
        stop.set()
    device.label([device.score(seen(scans[0]))[0].id], "Benign")
    device.score(seen(scans[1]))  # which is not yet written
    assert holds_address(folder)

    erasing.erase(device._store, Selector.of(bytes(16), [HOST], keep_out=True), Clock.here())
    device._store.scrub()

    assert device.score(seen(scans[0]))[0].alert
    with pytest.raises(RescindError, match="is not the id"):
        device.label([device.score(seen(scans[1]))[0].id], "Benign")
    assert not holds_address(folder)


def test_score_takes_one_mapping_and_its_id_works_in_label(edge, device, folder, scans):
    (alone,) = device.score(scans[0])
    assert [alone] == device.score(scans[:1])

    assert edge("label", alone.id, "--class", "Benign", "--dir", folder).status == 0

    assert not device.score(scans[0])[0].alert
    with pytest.raises(RescindError, match="is not the id"):
        device.label([device.score(scans[1], remember=False)[0].id], "Benign")


@pytest.mark.parametrize("stray", [{}, {"event_type": "dns"}, None, "text"])
def test_score_drops_no_record_in_silence(device, scans, stray):
    with pytest.raises(RescindError, match="flow 2"):
        device.score([scans[0], stray, scans[1]])


def test_score_reads_no_file(device, scans, log):
    with pytest.raises(RescindError, match="use `detect`"):
        device.score(str(log(scans)))
