"""Whole batches are parsed at once, which must give just what reading row by row gives."""

import json
import tempfile
from pathlib import Path
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from edge_sdk.common.readers import lines
from edge_sdk.common.readers.flows import read_flows
from edge_sdk.common.readers.sensors import records
from edge_sdk.common.readers.sensors.connections import AS_LOGGED, CATEGORICAL, NUMERIC
from edge_sdk.common.readers.sensors.zeek_fields import Fields
from edge_sdk.common.readers.tables.cells import Splitter
from protocol.errors import RescindError
from protocol.model.encoder import Schema
from protocol.origins import address, time_of
from tests.sensors import FIELDS, ZEEK_HEADING, connections

ZEEK = [each.tsv().split() for each in connections(12, "Benign", "Scan")]
TABLE = [
    [f"2026-03-02T09:00:{n:02}.250000+00:00", "10.0.0.1", "80", f"{n}.5", f"{n}.5", "tcp", "Scan"]
    for n in range(12)
]
ODD = [
    "", "-", " ", "(empty)", "0", "-0.0", "-1", "1.5", " 7", "1e3", "70000", "1e400", "nan", "1_0",
    "0x10", "\uff11", "Total", "sum", "icmp", "TCP", "^fR", "#", '"', "a,b", "a\tb", "x" * 300,
    "1772000001500", "1700000000.0000005", "2026-02-30T09:00:00.000000+00:00",
]  # fmt: skip


def as_json(row):
    def value(cell):
        try:
            return json.loads(cell)
        except ValueError:
            return cell

    cells = zip(FIELDS.split(), row, strict=True)
    return json.dumps({name: value(cell) for name, cell in cells if cell != "-"})


SENSORS, EARLIER = (Schema(names, CATEGORICAL, "label") for names in (NUMERIC, AS_LOGGED))
FORMS = {
    "csv": (
        Schema(["dport", "rate"], ["proto"], "label"),
        "time,src_ip,dport,rate,rate,proto,label\n",
        TABLE,
        ",".join,
    ),
    "zeek": (SENSORS, ZEEK_HEADING, ZEEK, "\t".join),
    "earlier": (EARLIER, ZEEK_HEADING, ZEEK, "\t".join),
    "zeek-cut": (SENSORS, FIELDS.replace(" ", "\t") + "\n", ZEEK, "\t".join),
    "iot-23": (
        SENSORS,
        ZEEK_HEADING[:-1] + "   label\n",
        ZEEK,
        lambda row: "\t".join(row) + "   C&C",
    ),
    "json": (SENSORS, "", ZEEK, as_json),
}


def outcome(form, changes):
    schema, heading, rows, written = FORMS[form]
    rows, found, problems = [list(row) for row in rows], [], []
    for row, column, cell in changes:
        rows[row][column % len(rows[row])] = cell
    with tempfile.TemporaryDirectory() as folder, patch.object(lines, "BATCH_ROWS", 4):
        (path := Path(folder, "flows")).write_text(
            heading + "".join(f"{written(r)}\n" for r in rows)
        )
        try:
            for batch in read_flows(path, schema, lambda bad: problems.append(bad.line)):
                flows = batch.with_origins()
                places = [
                    (time_of(o.time), address(o.src_ip), address(o.dest_ip)) for o in batch.origins
                ]
                assert list(map(tuple, flows.all_origins())) == places
                cells = map(bytes, flows.numbers.copy()), flows.words.tolist(), flows.labels
                found += zip(batch.lines, batch.origins, *cells, strict=True)
        except RescindError as error:
            problems.append(str(error).replace(folder, ""))
    return found, problems


@pytest.mark.parametrize("form", FORMS)
def test_plain_lines_are_not_read_one_by_one(form):
    with (
        patch("edge_sdk.common.readers.flows._RowParser._numbers") as of_a_table,
        patch.object(Fields, "connection", autospec=True, side_effect=Fields.connection) as of_zeek,
    ):
        assert len(outcome(form, [])[0]) == 12
    assert of_a_table.call_count + of_zeek.call_count <= 1  # beside the heading


@pytest.mark.parametrize("form", FORMS)
@settings(max_examples=100)
@given(
    st.lists(st.tuples(st.integers(0, 11), st.integers(0, 16), st.sampled_from(ODD)), max_size=4)
)
def test_a_batch_gives_what_its_rows_give(form, changes):
    at_once = outcome(form, changes)
    with (
        patch.object(Splitter, "columns", return_value=None),
        patch.object(records, "_stock_connections", return_value=None),
    ):
        assert at_once == outcome(form, changes)
