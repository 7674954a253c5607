"""Labels for a whole capture, from its name, and by the ids that `detect` prints."""

import json
from collections import Counter
from dataclasses import replace

import pytest

from edge_sdk import Device
from protocol.errors import RescindError
from tests.coordinator.probes import operator
from tests.places import placed, records
from tests.sensors import connections, write_log
from tests.support import SPLIT

NEW = SPLIT.test[SPLIT.test.labels == "Scan"][:20]


def unlabelled(text):
    return "".join(line.rpartition(",")[0] + "\n" for line in text.splitlines())


def test_a_capture_without_labels_needs_a_class_or_a_telling_name(device, csv):
    capture, before = csv(NEW, unlabelled), device.status().rows["Flood"]
    with pytest.raises(RescindError, match="give --class or --alerts"):
        device.add(capture)
    assert device.add(capture.rename(capture.with_name("flood2.pcap.csv"))).rows == 20
    assert device.status().rows["Flood"] == before + 20


def test_bad_rows_store_nothing_unless_they_may_be_skipped(edge, folder, csv):
    file = csv(NEW, lambda text: text + "1,2\n")
    assert "line 22" in edge("add", file, "--dir", folder).err
    skipping = edge("add", file, "--skip-bad-rows", "--dir", folder)
    assert "20 rows added, 0 held already, 1 bad ones skipped" in skipping.out


def test_a_correction_outlasts_what_a_file_says(edge, folder, device, csv):
    device.add(csv(NEW))
    before = device.status().rows
    alert = json.loads(edge("detect", csv(NEW), "--dir", folder).out.splitlines()[0])
    assert edge("label", alert["id"], "--class", "benign", "--dir", folder).status == 0
    assert device.add(csv(NEW)).rows == 0
    assert device.status().rows == before | {
        "Scan": before["Scan"] - 1,
        "Benign": before["Benign"] + 1,
    }


def test_one_unknown_id_labels_nothing(device, csv):
    before, known = device.status().rows, next(device.detect(csv(NEW), keep_benign=True)).id
    with pytest.raises(RescindError, match="'beef' is not the id"):
        device.label([known, "beef"], "Benign")
    assert device.status().rows == before


def test_a_wipe_also_takes_the_flows_that_detection_remembered(device, folder, csv):
    def stored():
        return b"".join(file.read_bytes() for file in folder.glob("detect.db*"))

    list(device.detect(csv(NEW), keep_benign=True))
    assert NEW.numbers[0].tobytes() in stored()
    device._store.wipe()
    assert NEW.numbers[0].tobytes() not in stored()


@pytest.mark.parametrize("has_origins", [True, False])
@pytest.mark.parametrize("holder", ["device", "coordinator"])
def test_a_file_added_under_another_class_is_relabelled_on_purpose(fleet, holder, has_origins):
    def held():
        if holder == "device":
            return Counter(Device(fleet.devices["d0"].folder).status().rows)
        parts = [fleet.store.own_rows[part] for part in ("seed", "validation")]
        labels = (
            n for p in parts for n, c in zip(p.labels, p.copies, strict=True) for _ in range(c)
        )
        return Counter(map(fleet.model.classes.names.__getitem__, labels))

    add = Device(fleet.devices["d0"].folder).add if holder == "device" else operator(fleet).add_rows
    rows = records(placed(NEW, "10.0.0.9") if has_origins else NEW)
    add(rows, label="Scan")
    before = held()
    with pytest.raises(RescindError, match="20 of these flows are held under another class"):
        add(rows, label="Flood")
    assert held() == before
    added = add(rows, label="Flood", relabel=True)
    assert (added.rows, added.relabelled, added.classes) == (0, 20, {"Flood": 20})
    assert held() == before - Counter(Scan=20) + Counter(Flood=20)
    assert add(rows, label="Scan", relabel=True).relabelled == 20
    assert held() == before


def test_equal_features_at_another_time_are_no_relabelling(device):
    device.add(records(placed(NEW, "10.0.0.9")), label="Scan")
    assert device.add(records(placed(NEW, "10.0.0.8")), label="Flood").rows == 20


def test_a_rule_that_alerts_once_makes_no_benign_flows_of_the_rest(edge, site, tmp_path):
    scans, quiet = connections(100, "Scan", first=5000), connections(30, "Benign", first=6000)
    unreported = [replace(each, kind="Benign", host=each.source) for each in scans[1:]]
    log = write_log(tmp_path / "eve.json", [scans[0], *unreported, *quiet], "eve")
    before = site.status().rows["Benign"]
    assert (
        "By class: 30 Benign, 1 Scan"
        in edge("add", log, "--alerts", log, "--dir", site._folder).out
    )
    assert site.status().rows == {"Benign": before + 30, "Scan": 1}
    assert site.add(log, alerts=[log]).unlabelled == 99
