import os
from pathlib import Path

import numpy as np
import pytest

from coordinator.data.dataset import load_dataset, telling_columns, write_flows
from coordinator.data.encoder import fit_encoder
from coordinator.data.splitting import deal, feature_groups
from protocol.errors import RescindError
from protocol.model.encoder import Schema
from tests.support import DATASET, require

DATA = Path(os.environ.get("RESCIND_DATA", "../shared/data"))
CLEAN = "bytes,rate,proto,label\n10,0.5,tcp,Normal\n7,2.25,udp,Scan\n8,1,udp,Scan\n"


@pytest.fixture
def load(tmp_path):
    def load(text, **options):
        (tmp_path / "flows.csv").write_bytes(text.encode())
        return load_dataset(tmp_path / "flows.csv", **options)

    return load


@pytest.mark.parametrize("end", ["\n", ";\n"])
def test_raw_unsw_is_recognised_with_decimal_commas(load, end):
    row = "10.0.0.1;80;10.0.0.2;53;udp;CON;" + "0,5;" * 41

    dataset = load(f"{row};0{end}{row}Worms;1{end}")

    assert (dataset.name, dataset.classes.names) == ("UNSW-NB15 (raw)", ["Normal", "Worms"])
    assert (dataset.flows.numbers == 0.5).all()


def test_an_accent_or_a_space_is_the_same_in_either_form(load):
    dataset = load(CLEAN.replace("Scan", "Sp\u00e4her 1", 1).replace("Scan", "Spa\u0308her\u00a01"))

    assert len(dataset.classes.names) == 2


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeffFlows of May,,,\r\n\r\n" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", "\t"),
        CLEAN.replace("\n", ",,\n"),
    ],
    ids=["clean", "title", "decimal commas", "tabs", "unnamed columns"],
)
def test_columns_and_classes_are_found_however_the_file_was_saved(load, text):
    dataset = load(text)
    assert dataset.schema == Schema(["bytes", "rate"], ["proto"], "label")
    assert (dataset.classes.names, dataset.classes.benign) == (["Normal", "Scan"], [0])
    assert dataset.flows.numbers.tolist() == [[10, 0.5], [7, 2.25], [8, 1]]


def test_a_label_takes_its_most_common_spelling(load):
    assert load(CLEAN + "1,1,udp, SCAN\n").flows.labels.tolist() == ["Normal", *["Scan"] * 3]


def test_label_benign_and_rare_can_be_named(load):
    dataset = load(CLEAN, label="PROTO", benign=["UDP"], rare=["tcp"])
    assert (dataset.classes.benign, dataset.rare) == ([1], ["tcp"])
    assert dataset.dropped == {"label": "it gives the label away"}


def test_columns_that_are_no_features_are_dropped_with_a_reason(load):
    rows = (f"{n},10.0.0.{n % 3},,note {n},{n % 2},{n},{n % 2}\n" for n in range(50))
    dataset = load("Src Port,peer,spare,remark,attack,bytes,label\n" + "".join(rows))
    assert dataset.schema == Schema(["bytes"], [], "label")
    assert dataset.dropped == {
        "Src Port": "it identifies a flow, a host or a time",
        "peer": "it identifies a flow, a host or a time",
        "spare": "it is empty",
        "remark": "its text differs in most rows",
        "attack": "it gives the label away",
    }


@pytest.mark.parametrize(
    ("name", "cell"),
    [
        ("te", lambda n: f"2026-03-02 09:00:{n:02}.000"),
        ("seen", lambda n: f"7/7/2017 3:{n:02}"),
        ("x", lambda n: 1_772_000_000_000 + n),
        ("dst2src_last_seen_ms", lambda n: n),
        ("flowStartMilliseconds", lambda n: n),
        ("sp", lambda n: 40_000 + n),
        ("L4_SRC_PORT", lambda n: 40_000 + n),
        ("srcPort", lambda n: 40_000 + n),
        ("type", lambda n: ("normal", "scanning", "normal", "backdoor")[n % 4]),
        ("Attack Type", lambda n: n % 4),
        ("is_malicious", lambda n: n % 2),
        ("note", lambda n: ("benign", "mirai")[n % 2]),
    ],
)
def test_a_time_a_source_port_or_a_second_label_is_no_feature(load, name, cell):
    dataset = load(f"bytes,{name},label\n" + "".join(f"{n},{cell(n)},{n % 2}\n" for n in range(60)))
    assert (dataset.schema, list(dataset.dropped)) == (Schema(["bytes"], [], "label"), [name])


@pytest.mark.parametrize("spelling", ["1 {:03}", "'1{:03}", "{1:#x}", "\uff11{:03}", "1.{:03}E+3"])
def test_a_column_of_numbers_in_another_spelling_stays_one_of_numbers(load, spelling):
    rows = (f"{spelling.format(n, 1000 + n)},{n % 2}\n" for n in [*range(30)] * 3)
    dataset = load("bytes,label\n" + "".join(rows))
    assert dataset.flows.numbers.ravel().tolist() == [*range(1000, 1030)] * 3


def test_a_placeholder_is_no_label(load, tmp_path):
    for name in ("Benign", "Scan"):
        (tmp_path / f"{name}.csv").write_text("bytes,Label\n1,No Label\n2,No Label\n")
    assert load_dataset(tmp_path).classes.names == ["Benign", "Scan"]
    with pytest.raises(RescindError, match="line 5: 'NeedManualLabel' is no class"):
        load(CLEAN + "1,1,udp,NeedManualLabel\n")


def test_cic_ids2017s_dash_is_a_dash_in_each_of_its_spellings(tmp_path):
    dashes = b"\x96", "\ufffd".encode(), "\u2013".encode(), b"-"
    rows = b"".join(b"1,Web Attack %s XSS\n" % dash for dash in dashes)
    (tmp_path / "flows.csv").write_bytes(b"bytes,Label\n1,BENIGN\n" + rows + b",\n" * 9)
    assert load_dataset(tmp_path / "flows.csv").classes.names == ["BENIGN", "Web Attack - XSS"]


def test_nfstreams_table_keeps_only_its_measurements(load):
    header = (
        "id,expiration_id,src_ip,src_mac,src_oui,src_port,dst_port,vlan_id,"
        "bidirectional_first_seen_ms,bidirectional_packets,src2dst_bytes,application_name,label\n"
    )
    rows = (
        f"{n},0,10.0.0.1,02:00:00:00:00:01,02:00:00,{n},80,0,{n},4,{n},TLS,{n % 2}\n"
        for n in range(9)
    )
    schema = load(header + "".join(rows)).schema
    assert schema.numeric == ["expiration_id", "dst_port", "bidirectional_packets", "src2dst_bytes"]
    assert schema.categorical == ["application_name"]


@pytest.mark.parametrize(
    ("text", "options", "cause"),
    [
        (CLEAN.replace("Scan", "normal"), {}, "has 1 class in column 'label'"),
        (CLEAN.replace("label", "kind"), {}, "no label column.*--label"),
        (CLEAN, {"label": "kind"}, "no column 'kind'"),
        (CLEAN.replace("Normal", "Fine"), {}, "--benign"),
        (CLEAN, {"rare": ["Worm"]}, "no class 'Worm'"),
        (CLEAN + "1,1,udp,\n", {}, "line 5: the label is empty"),
        (CLEAN + "l0,1,udp,Scan\n", {}, "line 5: 'l0' in column 'bytes'"),
        (CLEAN.replace("1,udp,", '1,udp,"'), {}, "line 4 is not CSV"),
        ("bytes,label\n", {}, "no rows"),
        ("proto,label\ntcp,Normal\n", {}, "no numeric column"),
        ("", {}, "is empty"),
    ],
)
def test_an_unusable_file_is_refused_with_its_cause(load, text, options, cause):
    with pytest.raises(RescindError, match=cause):
        load(text, **options)


def test_a_missing_file_is_refused(tmp_path):
    with pytest.raises(RescindError, match=r"cannot read .*none\.csv"):
        load_dataset(tmp_path / "none.csv")


def test_written_flows_read_back_exactly(tmp_path):
    dataset = load_dataset(write_flows(tmp_path / "flows.csv", DATASET.schema, DATASET.flows))
    assert (dataset.schema, dataset.classes) == (DATASET.schema, DATASET.classes)
    assert dataset.flows.numbers.tobytes() == DATASET.flows.numbers.tobytes()


def test_a_refitted_encoder_keeps_its_width_and_range():
    first = fit_encoder(DATASET.schema, DATASET.flows)
    encoded = fit_encoder(DATASET.schema, DATASET.flows[:1], like=first).encode(DATASET.flows)
    assert encoded.shape[1] == first.width
    assert np.abs(encoded).max() <= 1


def test_copies_of_a_flow_are_dealt_to_one_part():
    flows = DATASET.flows[np.tile(np.arange(500), 2)]
    parts = deal(flows, lambda: [0.8, 0.2], np.random.default_rng(1))
    groups = feature_groups(flows)
    assert not set(groups[parts == 0]) & set(groups[parts == 1])
    assert parts.mean() == pytest.approx(0.2, abs=0.02)


@pytest.mark.parametrize(
    ("file", "name", "rows", "classes", "benign", "leaking"),
    [
        ("unsw-nb15.csv.gz", "UNSW-NB15", 82_332, 10, 1, {"id", "label"}),
        ("rt-iot2022.csv.gz", "RT-IoT2022", 123_117, 12, 3, {"", "id.orig_p", "id.resp_p"}),
    ],
)
def test_a_public_data_set_loads_without_options(file, name, rows, classes, benign, leaking):
    require((DATA / file).exists(), f"{file} in RESCIND_DATA")
    dataset = load_dataset(DATA / file)
    assert (dataset.name, len(dataset.flows), set(dataset.dropped)) == (name, rows, leaking)
    assert (len(dataset.classes.names), len(dataset.classes.benign)) == (classes, benign)
    assert len(dataset.rare) == 2
    assert np.isfinite(dataset.flows.numbers).all()


def test_a_table_without_a_header_needs_its_columns_named(load):
    rows = CLEAN.partition("\n")[2]
    with pytest.raises(RescindError, match=r"no header.*--columns"):
        load(rows)
    dataset = load(rows, columns=["bytes", "rate", "proto", "label"], drop=["Rate"])
    assert dataset.flows.numbers.tolist() == [[10], [7], [8]]
    assert dataset.dropped == {"rate": "--drop names it"}


def test_labels_can_be_merged(load):
    dataset = load(CLEAN + "1,1,udp,Probe\n", rename={"PROBE": "Scan"})
    assert (dataset.classes.names, dataset.schema.renamed) == (
        ["Normal", "Scan"],
        {"probe": "Scan"},
    )


def test_a_column_that_gives_the_label_away_is_found(load):
    rows = (f"{n * 7 % 31},{n % 3 + 5},{'abb'[n % 3]},{n % 3}\n" for n in range(300))
    assert telling_columns(load("bytes,rule,verdict,label\n" + "".join(rows))) == [
        "rule",
        "verdict",
    ]
    assert telling_columns(DATASET) == []


def test_a_label_that_looks_like_a_formula_is_written_as_text(tmp_path):
    flows = DATASET.flows[np.arange(40)]
    flows.labels[flows.labels != "Benign"] = "=1+1"
    path = write_flows(tmp_path / "flows.csv", DATASET.schema, flows)
    assert ",=1+1" not in path.read_text()
    assert load_dataset(path).classes.names == ["=1+1", "Benign"]


def test_times_that_cannot_be_kept_bring_one_warning(load, caplog):
    load("time,bytes,label\n" + "".join(f"7/7/2017 3:30,{n},{n % 2}\n" for n in range(600)))
    assert caplog.text.count("'7/7/2017 3:30' is neither ISO 8601") == 1
