"""Zeek's and Suricata's logs, and the labels that come with them."""

import json
from datetime import datetime, timezone

import pytest

from edge_sdk.common.readers.flows import read_flows
from edge_sdk.common.readers.labels import Labelling
from edge_sdk.common.readers.lines import refuse
from edge_sdk.common.readers.mappings import flows_from_mappings
from edge_sdk.common.readers.sensors.alerts import read_alerts
from edge_sdk.common.readers.sensors.connections import AS_LOGGED, CATEGORICAL, NUMERIC
from protocol.errors import RescindError
from protocol.model.encoder import Schema
from tests.sensors import FIELDS, ZEEK_HEADING, Connection, connections, write_log, zeek_row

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
        (MIXED[0].json().replace("orig_pkts", "x"), "line 1.*lacks the field 'orig_pkts'"),
        (MIXED[0].json().replace("history", "x"), "line 1.*lacks the field 'history'"),
        ("ts\tid.resp_p\tproto\tconn_state\n1\t80\ttcp\tSF\n", "lacks the fields.*'duration'"),
        (MIXED[0].eve().replace('"tcp"', '"x"'), "lacks the field 'tcp'"),
        (MIXED[0].json().replace('"tcp"', '"6"'), "'6' in 'proto' is none of Zeek's"),
        (MIXED[0].tsv(), "Zeek's conn.log with its #fields line"),
        (json.dumps(MIXED[0].record(), indent=2), "on one line of JSON"),
        (ZEEK_HEADING + MIXED[0].tsv().replace("40000", "70000"), "line 4.*id.orig_p"),
    ],
)
def test_another_kind_of_log_is_refused_with_its_cause(tmp_path, text, cause):
    (tmp_path / "log").write_text(text)
    with pytest.raises(RescindError, match=cause):
        list(read_flows(tmp_path / "log", SCHEMA))


def each_record(change):
    return "".join(json.dumps(change(each.record())) + "\n" for each in MIXED)


def renamed(separator):
    return each_record(lambda r: {name.replace(".", separator): x for name, x in r.items()})


def nested(record):
    ends = {name[3:]: record.pop(name) for name in list(record) if name.startswith("id.")}
    return record | {"id": ends}


def in_iso(record):
    return record | {"ts": datetime.fromtimestamp(record["ts"], timezone.utc).isoformat()}


def with_all_stock_fields(connection):
    cells = connection.tsv().split()
    return "\t".join([*cells[:12], "T", "F", "0", *cells[12:], "-"]) + "\n"


ROWS = "".join(each.tsv() for each in MIXED)
DIALECTS = {
    "null for unset": each_record(dict),
    "underscores": renamed("_"),
    "dashes": renamed("-"),
    "nested ends": each_record(nested),
    "milliseconds": each_record(lambda r: r | {"ts": int(r["ts"] * 1000)}),
    "ISO times": each_record(in_iso),
    "numbers as text": each_record(
        lambda r: {k: "-" if x is None else str(x) for k, x in r.items()}
    ),
    "retyped words": each_record(lambda r: r | {"proto": " TCP"}),
    "a path": each_record(lambda r: r | {"_path": "conn_long", "_write_ts": 1}),
    "services as a list": each_record(lambda r: r | {"service": [r["service"] or ""]}),
    "zeek-cut": "".join(map(with_all_stock_fields, MIXED)),
    "zeek-cut -m": FIELDS.replace(" ", "\t") + "\n" + ROWS,
    "zeek-cut -m -F ,": (FIELDS.replace(" ", "\t") + "\n" + ROWS).replace("\t", ","),
    "zeek-cut -C of an absent field": (ZEEK_HEADING + ROWS)
    .replace("\tproto", "\t\tproto")
    .replace("\ttcp", "\t\ttcp"),
    "another separator": (ZEEK_HEADING + ROWS).replace("\t", "|").replace("x09", "x7c"),
    "another unset field": "#unset_field\tNONE\n" + ZEEK_HEADING + ROWS.replace("\t-", "\tNONE"),
    "NUL padding": "\0" * 2**21 + ZEEK_HEADING + ROWS + "\0" * 100,
}


@pytest.mark.parametrize("dialect", DIALECTS)
def test_each_of_zeeks_dialects_gives_the_same_flows(tmp_path, dialect):
    (plain,) = read_flows(write_log(tmp_path / "plain", MIXED), SCHEMA)
    (tmp_path / "log").write_text(DIALECTS[dialect])
    (batch,) = read_flows(tmp_path / "log", SCHEMA)
    assert (features(batch), list(batch.origins)) == (features(plain), list(plain.origins))


def test_records_that_are_no_flows_are_counted_aloud(tmp_path, caplog):
    others = '{"_path":"dns","query":"x"}\n{"event_type":"stats"}\n' * 2
    (tmp_path / "log").write_text(others + MIXED[0].json())
    assert [len(batch.flows) for batch in read_flows(tmp_path / "log", SCHEMA)] == [1]
    assert "2 'dns', 2 'stats'" in caplog.text


def test_a_program_is_told_of_a_record_that_is_no_flow():
    with pytest.raises(RescindError, match="line 2: it is a record of 'alert'"):
        list(flows_from_mappings([MIXED[0].record(), {"event_type": "alert"}], SCHEMA))


@pytest.mark.parametrize("key", ["label", "Label", "detailed-label", "class"])
def test_labels_in_json_count_and_not_the_files_name(tmp_path, key):
    lines = (json.dumps(each.record() | {key: each.kind}) + "\n" for each in MIXED)
    (log := tmp_path / "Scan.log").write_text("".join(lines))
    (batch,) = Labelling(SCHEMA).apply(read_flows(log, SCHEMA))
    assert batch.flows.labels.tolist() == [each.kind for each in MIXED]


def event(port, protocol, packets, sizes, seconds=0.0, flags=("00", "00"), **more):
    times = {"start": "2023-11-14T22:13:00Z", "end": f"2023-11-14T22:13:{seconds:09.6f}Z"}
    names = "pkts_toserver", "pkts_toclient", "bytes_toserver", "bytes_toclient"
    return {
        "event_type": "flow", "flow_id": 1, "src_ip": "192.0.2.1", "dest_ip": "192.0.2.2",
        "src_port": 40_000, "dest_port": port, "proto": protocol,
        "flow": times | dict(zip(names, (*packets, *sizes), strict=True)),
        "tcp": dict(zip(("tcp_flags_ts", "tcp_flags_tc"), flags, strict=True)), **more,
    }  # fmt: skip


MAIL = (25, "tcp", "smtp,ssl", 2.5, "ShAdDaFf", 10, 900, 10, 4000)
PROBE = (23, "tcp", "-", "-", "S", 1, 44, 0, 0)
BOTH = {
    "STARTTLS, and a last ACK": (
        MAIL,
        event(
            25,
            "TCP",
            (10, 10),
            (1040, 4140),
            2.6,
            ("1b", "1b"),
            app_proto="tls",
            app_proto_orig="smtp",
        ),
    ),
    "LLMNR": (
        (5355, "udp", "dns", "-", "D", 1, 50, 0, 0),
        event(5355, "UDP", (1, 0), (64, 0), app_proto="failed"),
    ),
    "Modbus": (
        (502, "tcp", "modbus", 1, "ShAD", 3, 150, 1, 60),
        event(502, "TCP", (3, 1), (192, 74), 1, ("1a", "12")),
    ),
    "a padded frame": (PROBE, event(23, "TCP", (1, 0), (60, 0), 0, ("02", "00"))),
    "a tunnel": (
        MAIL,
        event(
            25, "TCP", (10, 10), (900, 4000), 2.5, ("1b", "1b"), app_proto="smtp", in_iface="wg0"
        ),
    ),
    "a tag that the card took off": (
        MAIL,
        event(
            25,
            "TCP",
            (10, 10),
            (1040, 4140),
            2.5,
            ("1b", "1b"),
            app_proto="smtp",
            in_iface="eth0",
            vlan=[7],
        ),
    ),
}


@pytest.mark.parametrize("case", BOTH)
def test_where_the_sensors_differ_their_features_do_not(tmp_path, case):
    (tmp_path / "log").write_text(ZEEK_HEADING + zeek_row(*BOTH[case][0]))
    (ours,), (theirs,) = (
        read_flows(tmp_path / "log", SCHEMA),
        flows_from_mappings(BOTH[case][1:], SCHEMA),
    )
    assert features(ours) == features(theirs)


def test_an_earlier_fleet_keeps_the_features_that_it_was_founded_on(tmp_path):
    lone_fin = (2, "tcp", "-", 0.001, "Fr", 1, 40, 1, 40)
    (tmp_path / "log").write_text(ZEEK_HEADING + zeek_row(*MAIL) + zeek_row(*lone_fin))
    (batch,) = read_flows(tmp_path / "log", Schema(AS_LOGGED, CATEGORICAL, "label"))
    assert features(batch)[0] == [
        [2.5, 25, 10, 900, 90, 1, 1, 0, 10, 4000, 400, 1, 1, 0],
        [pytest.approx(0.001), 2, 1, 40, 40, 0, 1, 0, 1, 40, 40, 0, 0, 1],
    ]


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


def test_alerts_below_a_floor_leave_their_flows_benign(tmp_path):
    text = "".join(e.eve().replace("10.0.0.66", f"10.0.{len(e.kind)}.66") for e in MIXED)
    text = text.replace('"Flood"', '"Flood", "severity": 1')
    (log := tmp_path / "eve.json").write_text(text)
    assert labels(log, f"{log}:2") == [each.kind.replace("Scan", "Benign") for each in MIXED]
    assert labels(log, f"{log}:3") == [each.kind for each in MIXED]
