import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

from edge_sdk import Device, RescindError
from edge_sdk.common.readers.flows import BATCH_ROWS, Batch
from edge_sdk.common.storage.layout import MODEL_FILE
from edge_sdk.store import withdrawing
from edge_sdk.store.folder import DATABASE, DeviceStore
from tests.places import unplaced
from tests.support import DATASET, SPLIT

HELD, NEW = SPLIT.devices[0], SPLIT.devices[1]


def mappings(flows):
    schema = DATASET.schema
    columns = [*schema.numeric, *schema.categorical, schema.label]
    rows = zip(flows.numbers.tolist(), flows.words, flows.labels, strict=True)
    return [dict(zip(columns, [*n, *w, label], strict=True)) for n, w, label in rows]


def total(device):
    return sum(device.status().rows.values())


def batches(flows):
    return [Batch("rows", flows, list(range(1, len(flows) + 1)))]


def test_adding_a_file_twice_adds_nothing(device, csv):
    assert device.add(csv(NEW[:50])) == unplaced(rows=50, known=0, forgotten=0)
    assert device.add(csv(NEW[:50])) == unplaced(rows=0, known=50, forgotten=0)
    assert device.add(mappings(NEW[:60])) == unplaced(rows=10, known=50, forgotten=0)
    assert total(device) == len(HELD) + 60


def test_copies_within_one_file_all_count(device, csv):
    assert device.add(csv(NEW[np.zeros(3, np.int64)])).rows == 3


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda text: text.rpartition(",")[0] + ",Worm", "line 601: .*no class 'Worm'.*Benign"),
        (lambda text: text.rpartition(",")[0] + ",", "line 601: the label is empty"),
        (lambda text: text + "1,2\n", "line 602: it has 2 cells"),
        (lambda text: text.replace("sent_gap", "gap"), "no column 'sent_gap'"),
        (lambda text: text.replace("label", "kind"), "no label column.*so give --class"),
    ],
)
def test_a_file_with_one_fault_adds_nothing(device, csv, change, cause):
    assert BATCH_ROWS < 600 <= len(NEW)
    with pytest.raises(RescindError, match=cause):
        device.add(csv(NEW[:600], change))
    assert total(device) == len(HELD)


def test_a_given_class_needs_no_label_column(device, csv):
    file, before = csv(NEW[:20], lambda text: text.replace("label", "kind")), device.status().rows
    with pytest.raises(RescindError, match="no class 'Worm'"):
        device.add(file, label="Worm")
    device.add(file, label="scan")
    assert device.status().rows == before | {"Scan": before.get("Scan", 0) + 20}


def test_scores_tell_attacks_from_benign_flows(device):
    found = device.score(mappings(SPLIT.test))
    labels, alerts, scores = np.array([(d.label, d.alert, d.score) for d in found], object).T
    attacks = SPLIT.test.labels != "Benign"
    assert (labels == SPLIT.test.labels).mean() > 0.8
    assert (alerts == (labels != "Benign")).all()
    assert 0 <= scores[~attacks].mean() < 0.3 < 0.7 < scores[attacks].mean() <= 1


def test_a_file_and_mappings_give_the_same_detections(device, csv):
    detected, scored = list(device.detect(csv(NEW[:30]))), device.score(mappings(NEW[:30]))
    assert [(d.line - 1, d.label, d.score) for d in detected] == [
        (d.line, d.label, d.score) for d in scored
    ]


def test_scoring_nothing_gives_nothing_and_a_missing_column_is_named(device):
    assert device.score([]) == []
    with pytest.raises(RescindError, match="flow 1 has no 'sent_packets'"):
        device.score([{"sent_bytes": 1}])


def test_score_and_add_are_safe_from_any_thread(device, folder):
    parts = [mappings(NEW[start : start + 25]) for start in range(0, 400, 25)]
    with ThreadPoolExecutor(8) as pool:
        added = [pool.submit(device.add, part) for part in parts * 2]
        scored = list(pool.map(device.score, parts))
    assert scored == list(map(Device(folder).score, parts))
    assert sum(future.result().rows for future in added) == total(device) - len(HELD) == 400


def test_withdrawing_a_row_that_was_never_held_withdraws_nothing(device):
    with pytest.raises(RescindError, match="does not hold the row at line 601"):
        device.withdraw(mappings(HELD[:600]) + mappings(NEW[:1]))
    assert (total(device), device.status().withdrawals) == (len(HELD), [])


def test_withdrawing_no_rows_does_not_withdraw_the_device(device):
    with pytest.raises(RescindError, match="no rows were given"):
        device.withdraw([])
    assert device.status().withdrawals == []


def test_withdrawn_rows_stay_out_at_once_and_asking_again_is_the_same_request(device, folder):
    store = DeviceStore(folder)
    name = withdrawing.withdraw_rows(store, batches(HELD[:10]))
    assert withdrawing.withdraw_rows(store, batches(HELD[:10])) == name
    assert device.add(mappings(HELD[:10])).rows == 0
    assert total(device) == len(HELD) - 10


def test_a_withdrawn_device_takes_no_more_rows(device, folder):
    withdrawing.withdraw_device(DeviceStore(folder))
    with pytest.raises(RescindError, match="left its fleet"):
        device.add(mappings(NEW[:1]))
    assert total(device) == 0


def test_a_wipe_leaves_no_row_in_any_file(device, folder):
    def traces():
        stored = b"".join(path.read_bytes() for path in folder.iterdir() if path.is_file())
        return sum(row.tobytes() in stored for row in HELD.numbers)

    assert traces() == len(HELD)
    DeviceStore(folder).wipe()
    assert traces() == 0
    with pytest.raises(RescindError, match="was removed"):
        device.score([])


def test_a_damaged_model_is_not_used(folder):
    (folder / MODEL_FILE).write_bytes((folder / MODEL_FILE).read_bytes()[:-1])
    with pytest.raises(RescindError, match="no model yet"):
        Device(folder).score([])


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        ("PRAGMA user_version = 99", "upgrade Rescind"),
        ("DELETE FROM meta WHERE key = 'state'", "damaged"),
        ("UPDATE meta SET record = x'c1'", "damaged"),
        ("DROP TABLE meta", "damaged"),
        (lambda data: b"", "damaged"),
        (lambda data: b"not a database" * 99, "restore it"),
        (lambda data: data[:5000], "restore it"),
    ],
)
def test_a_newer_or_corrupt_folder_is_refused_untouched(folder, damage, cause):
    path = folder / DATABASE
    if callable(damage):
        path.write_bytes(damage(path.read_bytes()))
    else:
        with closing(sqlite3.connect(path, isolation_level=None)) as connection:
            connection.execute(damage)
    before = path.read_bytes()
    with pytest.raises(RescindError, match=cause):
        Device(folder)
    assert path.read_bytes() == before


def test_importing_the_sdk_loads_nothing_of_the_coordinator():
    code = "import sys, edge_sdk.cli; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "edge_sdk.device" in loaded
    assert not {"torch", "onnx", "onnxruntime", "coordinator", "rich"} & set(loaded)
