import gzip

import numpy as np
import pytest

from edge_sdk.common.readers.flows import BATCH_ROWS, read_flows
from edge_sdk.common.readers.lines import MAX_LINE
from edge_sdk.common.readers.mappings import flows_from_mappings
from edge_sdk.common.readers.tables.table import MAX_COLUMNS
from protocol.errors import RescindError
from protocol.model.encoder import Flows, Schema

SCHEMA = Schema(["bytes", "rate"], ["proto"], "label")
HEADER = "bytes,rate,proto,label\n"
CLEAN = HEADER + "1200,0.5,tcp,Benign\n7,2.25,udp,Scan\n"
EXPECTED = [[1200, 0.5], [7, 2.25]], [["tcp"], ["udp"]], ["Benign", "Scan"]
SEMICOLONS = HEADER.replace(",", ";")


def values(batches):
    flows = Flows.concatenate([batch.flows for batch in batches])
    return flows.numbers.tolist(), flows.words.tolist(), flows.labels.tolist()


@pytest.fixture
def read(tmp_path):
    def read(content, name="flows.csv", **options):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return list(read_flows(path, SCHEMA, **options))

    return read


SAVED = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "pipes": CLEAN.replace(",", "|"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "byte-order mark": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no final newline": CLEAN.strip(),
    "title rows": 'sep=,\nExport of "gate 1", by rate\n\n' + CLEAN,
    "empty rows": CLEAN.replace("\n", "\n\n,,,\n"),
    "case": CLEAN.replace(HEADER, HEADER.upper()).replace("tcp", "TCP"),
    "padding": CLEAN.replace(",", " , "),
    "padded quotes": '"bytes", "rate", "proto", "label"\n1200, "0.5", "tcp", Benign\n'
    '7, 2.25, "udp", "Scan"\n',
    "trailing separator": CLEAN.replace("Scan", "Scan,"),
    "other columns": "label,note,proto,rate,bytes\nBenign,x,tcp,.5,1.2e3\nScan,,udp,2.25,+7\n",
    "a total": CLEAN + "1207,2.75,,Total\n",
    "a total in the first column": CLEAN + "Grand total:,2.75,,\n",
    "a mean": CLEAN + "Average,1.375,,\n",
    "nfdump's summary": CLEAN
    + "Summary\nflows,bytes,packets,avg_bps,avg_pps,avg_bpp\n2,1,1,1,1,1\n",
    "NUL padding": "\0" * 4096 + CLEAN,
    "other spellings": CLEAN.replace("1200", "1 200").replace("7,", "0x7,").replace("0.5", "'0.5"),
    "joined files": f"\ufeff{HEADER}1200,0.5,tcp,Benign\n\ufeff{HEADER}7,2.25,udp,Scan\n",
}


@pytest.mark.parametrize("way", SAVED)
def test_a_file_reads_the_same_however_it_was_saved(read, way):
    assert values(read(SAVED[way])) == EXPECTED


def test_a_gzipped_file_reads_the_same(read):
    assert values(read(gzip.compress(CLEAN.encode()), "flows.csv.GZ")) == EXPECTED


def test_mappings_read_like_a_file():
    rows = [
        {"Bytes": 1200, "rate": "0.5", "proto": " TCP", "label": "Benign", "other": None},
        {"bytes": np.int64(7), "rate": np.float32(2.25), "proto": "udp", "label": "Scan"},
    ]
    assert values(flows_from_mappings(rows, SCHEMA)) == EXPECTED


@pytest.mark.parametrize("cell", ["", " ", "-", "NaN", "na", "N/A", "null"])
def test_a_missing_value_is_zero_or_the_empty_word(read, cell):
    assert values(read(f"{HEADER}{cell},1,{cell},Scan")) == ([[0, 1]], [[""]], ["Scan"])


def test_infinity_is_the_largest_number_and_zero_has_no_sign(read):
    (batch,) = read(f"{HEADER}Infinity,-1e300,tcp,Scan\n-0.0,-1e-60,tcp,Scan")
    largest = np.finfo(np.float32).max
    assert batch.flows.numbers[0].tolist() == [largest, -largest]
    assert batch.flows.numbers[1].tobytes() == bytes(8)


def test_a_point_is_decimal_once_another_number_shows_it(read):
    assert values(read(f"{SEMICOLONS}1.250;0.5;tcp;Scan"))[0] == [[1.25, 0.5]]


def test_line_numbers_are_those_of_the_file(read):
    text = f'Title\n{HEADER}\n1,1,"a\nb",Scan\n' + "1,1,tcp,Scan\n" * BATCH_ROWS
    lines = [line for batch in read(text) for line in batch.lines]
    assert lines == [4, *range(6, 6 + BATCH_ROWS)]


def test_bad_rows_can_be_reported_and_skipped(read):
    problems = []
    assert values(read(CLEAN + "x,1,tcp,Scan\n1,1\n", on_bad_row=problems.append)) == EXPECTED
    assert [str(problem).split(", ")[1][:6] for problem in problems] == ["line 4", "line 5"]


REFUSED = {
    "is empty": "\n \n",
    "no column 'rate'": "bytes,proto,label\n1,tcp,Scan\n",
    "no column 'bytes', 'rate'": "1,2,tcp,Scan\n",
    "'rate' twice": "bytes,rate,Rate,proto,label\n1,2,3,tcp,Scan\n",
    "line 4: '#DIV/0!' in column 'rate'": CLEAN + "1,#DIV/0!,tcp,Scan\n",
    "line 4: it has 3 cells": CLEAN + "1,1,tcp\n",
    "line 4: it has 5 cells": CLEAN + "1,0,5,tcp,Scan\n",
    "line 2: it has no number": HEADER + ",,(name),\n",
    "'1,200'.*no digit groups": HEADER + '"1,200",1,tcp,Scan\n',
    "both '.' and ','.*line 3": SEMICOLONS + "1;0,5;tcp;Scan\n1.200;1;tcp;Scan\n",
    "line 2: '1.200' could have": SEMICOLONS + "1.200;1;tcp;Scan\n",
    "line 2 is not CSV.*quotes": CLEAN.replace("Benign", '"Benign'),
    "not UTF-8": CLEAN.replace("udp", "üdp").encode("cp1252"),
    "NUL bytes": CLEAN.encode("utf-16-le"),
    "line 4 is over": CLEAN + "1" * (MAX_LINE + 1),
    "over 4,096 columns": "c," * MAX_COLUMNS + CLEAN,
}


@pytest.mark.parametrize("cause", REFUSED)
def test_an_unreadable_file_is_refused_with_its_cause(read, cause):
    with pytest.raises(RescindError, match=f"flows.csv.*{cause}"):
        read(REFUSED[cause])


@pytest.mark.parametrize("data", [CLEAN.encode(), gzip.compress(CLEAN.encode(), mtime=0)[:-9]])
def test_a_broken_gzip_file_is_refused(read, data):
    with pytest.raises(RescindError, match="not a whole gzip file"):
        read(data, "flows.csv.gz")


def test_a_missing_file_or_a_folder_is_refused(tmp_path):
    for path in (tmp_path / "none.csv", tmp_path):
        with pytest.raises(RescindError, match="cannot read"):
            list(read_flows(path, SCHEMA))
