"""Samples of the public data sets, each against a plain reading that shares no code with ours."""

import csv
import json
import math

import numpy as np
import pytest

from coordinator.data.columns import survey
from coordinator.data.dataset import load_dataset
from coordinator.demo.datasets import data_file
from edge_sdk.common.readers.flows import read_flows
from edge_sdk.common.readers.labels import Labelling
from edge_sdk.common.readers.sensors.connections import AS_LOGGED, CATEGORICAL
from protocol.model.encoder import Flows, Schema
from tests.support import require

LARGEST = float(np.finfo(np.float32).max)


def sample(name):
    require((path := data_file(f"formats/{name}")).exists(), f"formats/{name} in RESCIND_DATA")
    return path


def ours(path):
    layout = survey(path, None, (), ())
    batches = Labelling(layout.schema).apply(read_flows(path, layout.schema))
    return layout, Flows.concatenate([batch.flows for batch in batches])


def plain_rows(path, header=None):
    with open(path, encoding="cp1252", newline="") as file:
        return [{k.strip(): v.strip() for k, v in r.items()} for r in csv.DictReader(file, header)]


def value(cell):
    number = float(cell or 0)
    return 0 if math.isnan(number) else min(number, LARGEST)


@pytest.mark.parametrize(
    ("file", "name", "rows", "features", "label"),
    [
        ("cicflowmeter.csv", "CICFlowMeter", 2504, 76, lambda row: row["Label"]),
        ("ciciot2023-merged.csv", "CICIoT2023", 3330, 39, lambda row: row["Label"]),
        (
            "ciciot2023-captures/SqlInjection.pcap.csv",
            "CICIoT2023",
            5245,
            39,
            lambda _: "SqlInjection",
        ),
        (
            "ciciot2023-captures/Backdoor_Malware.pcap.csv",
            "CICIoT2023",
            3218,
            39,
            lambda _: "Backdoor_Malware",
        ),
        (
            "iotid20-sample.csv",
            "IoTID20",
            6252,
            25,
            lambda row: ("Normal", "Anomaly")[int(row["Label"])],
        ),
        (
            "unsw-nb15-raw-headerless.csv",
            "UNSW-NB15 (raw)",
            3500,
            41,
            lambda row: row["attack_cat"] or "Normal",
        ),
    ],
)
def test_a_published_table_is_read_as_it_is(file, name, rows, features, label):
    names = [row["Name"] for row in plain_rows(sample("unsw-nb15-raw-columns.csv"))]
    expected = plain_rows(sample(file), names if "headerless" in file else None)
    layout, flows = ours(sample(file))
    numeric, categorical = layout.schema.numeric, layout.schema.categorical
    assert (layout.preset.name, len(flows), len(numeric + categorical)) == (name, rows, features)
    assert flows.labels.tolist() == [
        label(row).replace("Backdoors", "Backdoor") for row in expected
    ]
    numbers = np.float32([[value(row[column]) for column in numeric] for row in expected])
    np.testing.assert_array_equal(flows.numbers, numbers)
    words = [[row[column].lower().strip("-") for column in categorical] for row in expected]
    assert flows.words.tolist() == words


def plain_connections(path):
    lines = path.read_text().splitlines()
    if lines[0].startswith("{"):
        return list(map(json.loads, lines))
    fields = next(line.split()[1:] for line in lines if line.startswith("#fields"))
    rows = (zip(fields, line.split(), strict=True) for line in lines if not line.startswith("#"))
    return [{name: cell for name, cell in row if cell != "-"} for row in rows]


@pytest.mark.parametrize(
    ("file", "rows"),
    [("zeek-conn.log", 360), ("zeek-conn-json.log", 50), ("iot23-conn.log.labeled", 5787)],
)
def test_a_real_zeek_log_is_read_as_it_is(file, rows):
    first_edition = Schema(AS_LOGGED, CATEGORICAL, "label")
    expected = plain_connections(sample(file))
    flows = Flows.concatenate([batch.flows for batch in read_flows(sample(file), first_edition)])
    assert len(flows) == rows
    for record, numbers, words, label in zip(
        expected, flows.numbers, flows.words, flows.labels, strict=True
    ):
        wanted = [
            float(record.get("duration", 0)),
            int(record["id.resp_p"]) * (record["proto"] != "icmp"),
        ]
        for end, is_own in (("orig", str.isupper), ("resp", str.islower)):
            packets, size = int(record[f"{end}_pkts"]), int(record[f"{end}_ip_bytes"])
            sent = "".join(filter(is_own, record.get("history", ""))).lower()
            wanted += [packets, size, size / max(packets, 1), "s" in sent or "h" in sent]
            wanted += ["f" in sent, "r" in sent]
        assert numbers.tolist() == pytest.approx(list(map(float, wanted)), rel=1e-5, abs=1e-6)
        assert words[0] == record["proto"]
        if record.get("service") in ("dns", "http", "ssl", None):
            assert words[1] == record.get("service", "").replace("ssl", "tls")
        assert "label" not in record or label == record.get("detailed-label", record["label"])


def test_a_folder_of_captures_takes_its_classes_from_their_names(tmp_path):
    lines = sample("ciciot2023-captures/SqlInjection.pcap.csv").read_text().splitlines(True)
    (tmp_path / "BenignTraffic3.pcap.csv").write_text("".join(lines[:50]))
    dataset = load_dataset([sample("ciciot2023-captures"), tmp_path])
    assert dataset.classes.names == ["Backdoor_Malware", "Benign", "SqlInjection"]
    assert (dataset.classes.benign, dataset.rare) == ([1], ["Backdoor_Malware", "SqlInjection"])


def test_the_first_edition_of_ciciot_loses_its_leaking_column(tmp_path):
    header = sample("ciciot2023-46-columns.txt").read_text().strip()
    (tmp_path / "part.csv").write_text(f"{header}\n{'1,' * 46}BenignTraffic\n{'2,' * 46}XSS\n")
    dataset = load_dataset(tmp_path / "part.csv")
    assert (len(dataset.schema.numeric), list(dataset.dropped)) == (45, ["IAT"])
    assert (dataset.classes.names, dataset.rare) == (["Benign", "XSS"], ["XSS"])


@pytest.mark.parametrize(
    ("file", "classes", "benign"),
    [
        ("ciciot2023-merged.csv", 34, "BENIGN"),
        ("iotid20-sample.csv", 2, "Normal"),
        ("iot23-conn.log.labeled", 4, "Benign"),
    ],
)
def test_a_sample_needs_no_option(file, classes, benign):
    found = load_dataset(sample(file)).classes
    assert (len(found.names), [found.names[i] for i in found.benign]) == (classes, [benign])
