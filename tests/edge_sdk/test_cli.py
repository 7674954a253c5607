import gzip
import json
import os
import subprocess
import sys

import pytest

from edge_sdk.common.readers.labels import class_in_name
from edge_sdk.common.storage.files import exclusive
from tests.support import SPLIT

NEW = SPLIT.devices[1][:40]


def test_add_and_status_report_as_json(edge, folder, csv, monkeypatch):
    monkeypatch.setenv("RESCIND_EDGE_DIR", str(folder))
    added = edge("add", csv(NEW), "--class", "Scan", "--json")
    assert added.status == 0
    left_out = dict.fromkeys(("known", "forgotten", "skipped", "withdrawn", "erased"), 0)
    told = {"rows": 40, "called_attacks": 0, "no_address": 40, "no_time": 40, "time_zone": ""}
    told |= {"classes": {"Scan": 40}, "relabelled": 0, "unlabelled": 0, "warning": ""}
    assert json.loads(added.out) == {str(csv(NEW)): told | left_out}
    assert "40 of its flows lack an address" in added.err
    status = json.loads(edge("status", "--json").out)
    assert (status["name"], status["running"], status["removed"]) == ("d0", False, False)
    assert sum(status["rows"].values()) == len(SPLIT.devices[0]) + 40
    assert "Agent: not running" in edge("status").out


def test_detect_prints_alerts_or_all_flows(edge, folder, csv):
    alerts, everything = (
        list(map(json.loads, edge("detect", csv(NEW), "--dir", folder, *more).out.splitlines()))
        for more in ([], ["--all"])
    )
    assert [line["line"] for line in everything] == list(range(2, 42))
    assert alerts == [line for line in everything if line["class"] != "Benign"] != []


def test_detect_skips_a_bad_row_aloud_and_fails_if_all_are_bad(edge, folder, csv):
    some = edge("detect", csv(NEW, lambda text: text + "1,2\n"), "--all", "--dir", folder)
    assert (some.status, some.out.count("\n")) == (0, 40)
    assert "line 42" in some.err
    assert edge("detect", csv(NEW[:0], lambda text: text + "1,2\n"), "--dir", folder).status == 1


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["add", "none.csv"], "cannot read none.csv"),
        (["detect", "coordinator.pub"], "has no column"),
        (["join", "coordinator.pub"], "not a ticket"),
        (["verify", "coordinator.pub"], "not authentic"),
        (["verify", "none.json", "--dir", "receipts"], "--key"),
        (["status", "--dir", "none"], "not a device folder"),
    ],
)
def test_a_refusal_is_one_line_and_status_1(edge, folder, monkeypatch, arguments, cause):
    monkeypatch.chdir(folder)
    result = edge(*arguments)
    assert (result.status, result.out, result.err.count("\n")) == (1, "", 1)
    assert result.err.startswith("error: ")
    assert cause in result.err


@pytest.mark.parametrize("arguments", [["add"], ["fly"], ["withdraw", "--timeout", "-1"]])
def test_wrong_usage_is_status_2(edge, arguments):
    assert edge(*arguments).status == 2


def test_a_second_agent_is_refused(edge, folder):
    with exclusive(folder, "busy"):
        result = edge("run", "--dir", folder)
    assert result.status == 1
    assert "already runs" in result.err


def test_a_withdrawal_outlives_its_timeout(edge, folder):
    with exclusive(folder, "busy"):  # as if another process ran the agent
        results = [edge("withdraw", "--yes", "--timeout", 0, "--dir", folder) for _ in range(2)]
    assert [(result.status, "it stands" in result.err) for result in results] == [(1, True)] * 2
    (pending,) = json.loads(edge("status", "--json", "--dir", folder).out)["withdrawals"]
    assert pending["withdrawal"]["rows"] == len(SPLIT.devices[0])


def test_detect_works_where_nothing_can_be_written(folder, csv):
    def without_room(*arguments):
        command = ["prlimit", "--fsize=0", sys.executable, "-m", "edge_sdk", *arguments]
        return subprocess.run(
            [*command, "--dir", folder], capture_output=True, text=True, check=False
        )

    assert without_room("detect", csv(NEW), "--all").stdout.count("\n") == len(NEW)
    assert "check the space on its disk" in without_room("add", csv(NEW)).stderr


def test_a_file_cannot_steer_the_terminal(edge, folder, csv):
    result = edge("add", csv(NEW, lambda text: text.replace("Benign", "\x1b[2J")), "--dir", folder)
    assert r"\x1b[2J" in result.err
    assert "\x1b" not in result.err


def test_json_spells_out_a_name_that_is_not_utf8(edge, folder, csv):
    name = os.fsdecode(b"caf\xe9")
    folder, file = folder.rename(folder.with_name(name)), csv(NEW)
    (folder / "receipts/request-1.json").touch()

    added = edge("add", file.rename(file.with_stem(name)), "--json", "--dir", folder)
    status = edge("status", "--json", "--dir", folder)

    assert json.loads(added.out)[str(file.with_stem(r"caf\xe9"))]["rows"] == 40
    assert json.loads(status.out)["receipts"][0].endswith(r"caf\xe9/receipts/request-1.json")


def test_such_a_name_passes_through_the_json_log_and_into_a_class():
    name = os.fsdecode(b"caf\xe9.csv")
    code = "import sys, logging; from edge_sdk.common.cli import logs; logs.start('json'); "
    command = [sys.executable, "-c", code + "logging.warning('%s', sys.argv[1])", name]

    logged = subprocess.run(command, capture_output=True, check=True).stderr

    assert json.loads(logged)["message"] == r"caf\xe9.csv"
    assert class_in_name(name) == r"caf\xe9"


@pytest.mark.parametrize("letter", ["x", "\N{GRINNING FACE}"])
def test_one_long_line_counts_towards_the_limit_of_a_gz_file(edge, folder, csv, letter):
    line = letter.encode() * (2**26 // len(letter.encode()))
    file = csv(NEW).with_suffix(".gz")
    file.write_bytes(gzip.compress(csv(NEW).read_bytes() + line + b"\n"))

    result = edge("add", file, "--skip-bad-rows", "--dir", folder)

    assert (result.status, "unpacks to over 500 times" in result.err) == (1, True)
