"""Zeek's and Suricata's logs, and the labels that come with them."""

import json

import pytest

from edge_sdk.common.readers.alerts import read_alerts
from edge_sdk.common.readers.connections import CATEGORICAL, NUMERIC
from edge_sdk.common.readers.flows import read_flows
from edge_sdk.common.readers.labels import Labelling
from edge_sdk.common.readers.lines import refuse
from edge_sdk.common.readers.mappings import flows_from_mappings
from protocol.errors import RescindError
from protocol.model.encoder import Schema
from tests.sensors import ZEEK_HEADING, Connection, connections, write_log

SCHEMA = Schema(NUMERIC, CATEGORICAL, "label")
MIXED = connections(60, "Benign", "Scan", "Flood")


def features(batch):
    return batch.flows.numbers.tolist(), batch.flows.words.tolist()


def test_a_connection_has_the_features_that_the_docs_name(tmp_path):
    one = Connection(0, "Benign", 443, 1.5, (4, 2), (400, 3000))
    (batch,) = read_flows(write_log(tmp_path / "conn.log", [one]), SCHEMA)
    sides = [4, 400, 100, 1, 1, 0], [2, 3000, 1500, 1, 1, 0]
    assert features(batch) == ([[1, 443, *sides[0], *sides[1], 0]], [["tcp", "tls"]])
    time = "2023-11-14T22:13:20.250000+00:00"
    assert batch.origins[0][:6] == (time, "10.0.0.7", "40000", "192.0.2.1", "443", "C0")


def test_every_sensor_gives_a_connection_the_same_features_and_origin(tmp_path):
    batches = [
        *(
            next(read_flows(write_log(tmp_path / form, MIXED, form), SCHEMA))
            for form in ("tsv", "json", "eve")
        ),
        next(flows_from_mappings([json.loads(each.json()) for each in MIXED], SCHEMA)),
    ]
    assert len(batches[0].flows) == len(MIXED)
    for batch in batches[1:]:
        assert features(batch) == features(batches[0])
        assert [o[:5] for o in batch.origins] == [o[:5] for o in batches[0].origins]


@pytest.mark.parametrize("form", ["tsv", "json", "eve"])
def test_a_damaged_line_is_reported_and_spares_the_others(tmp_path, form):
    log, problems = write_log(tmp_path / "log", MIXED, form), []
    lines = log.read_bytes().splitlines(keepends=True)
    log.write_bytes(b"".join([*lines[:9], lines[-1][:40] + b"\n", b"\xff\n", *lines[9:]]))
    (batch,) = read_flows(log, SCHEMA, problems.append)
    assert len(batch.flows) == len(MIXED)
    assert sorted(str(problem).split("line ")[1][:2] for problem in problems) == ["10", "11"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (ZEEK_HEADING.replace("history", "query"), "lacks the field 'history'"),
        (MIXED[0].tsv(), "Zeek's conn.log with its #fields line"),
        (json.dumps(MIXED[0].record(), indent=2), "on one line of JSON"),
        (ZEEK_HEADING + MIXED[0].tsv().replace("40000", "70000"), "line 4.*id.orig_p"),
    ],
)
def test_another_kind_of_log_is_refused_with_its_cause(tmp_path, text, cause):
    (tmp_path / "log").write_text(text)
    with pytest.raises(RescindError, match=cause):
        list(read_flows(tmp_path / "log", SCHEMA))


def labels(log, alert_file, given=None):
    with read_alerts([alert_file], refuse) as alerts:
        (batch,) = Labelling(SCHEMA, given, alerts, "Benign").apply(read_flows(log, SCHEMA))
    return batch.flows.labels.tolist()


def test_alerts_label_their_flows_and_the_others_are_benign(tmp_path):
    log = write_log(tmp_path / "eve.json", MIXED, "eve")
    assert labels(log, log) == [each.kind for each in MIXED]
    assert labels(log, log, "Bad") == ["Benign" if c.kind == "Benign" else "Bad" for c in MIXED]


def test_a_flow_whose_alert_is_missing_is_never_taken_for_benign(tmp_path):
    log = write_log(tmp_path / "eve.json", MIXED, "eve")
    with pytest.raises(RescindError, match="an alert that the alert files lack"):
        labels(log, write_log(tmp_path / "early.json", MIXED[:30], "eve"))
    with pytest.raises(RescindError, match="not Suricata's"):
        labels(write_log(tmp_path / "conn.log", MIXED), log)
