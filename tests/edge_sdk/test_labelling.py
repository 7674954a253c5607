"""Labels for a whole capture, from its name, and by the ids that `detect` prints."""

import json

import pytest

from protocol.errors import RescindError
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
