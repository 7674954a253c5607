"""Commands that only look need no write access, whether or not another process uses the folder."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack, closing

import pytest

from coordinator.store.folder import Store
from edge_sdk import Device
from edge_sdk.common.storage.files import exclusive
from tests.e2e.processes import Shell
from tests.sensors import connections, write_log
from tests.support import SPLIT

# Without this capability, root is bound by a file's mode like any other owner.
BOUND = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
COMMANDS = """
import importlib, json, sys
from typer.testing import CliRunner

group = getattr(importlib.import_module(sys.argv[1]), sys.argv[2])
for line in sys.stdin:
    result = CliRunner().invoke(group, json.loads(line))
    print(json.dumps([result.stdout, str(result.exception or "")]), flush=True)
"""


@pytest.fixture
def reader():
    """reader("rescind", folder) makes it read-only, and runs commands in one bound process."""
    started = []

    def start(program, folder):
        paths = [folder, *folder.rglob("*")]
        for path in paths:
            path.chmod(0o500 if path.is_dir() else 0o400)
        module = "coordinator.cli.commands" if program == "rescind" else "edge_sdk.cli"
        process = subprocess.Popen(
            [*BOUND, sys.executable, "-c", COMMANDS, module, program],
            stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True,
        )  # fmt: skip
        started.append((process, paths))

        def run(*arguments):
            line = json.dumps([*map(str, arguments), "--dir", str(folder)])
            print(line, file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        return run

    yield start
    for process, paths in started:
        process.communicate()
        for path in filter(os.path.exists, paths):
            path.chmod(0o700)


def rows(run):
    out, error = run("status", "--json")
    assert not error
    return sum(json.loads(out)["rows"].values())


def test_a_device_folder_of_format_1_is_shown_and_left_as_it_is(reader, released):
    folder, run = released / "devices/d3", reader("rescind_edge", released / "devices/d3")
    before = {path: path.read_bytes() for path in folder.glob("*.*")}

    assert rows(run) == sum(json.loads((released / "seen.json").read_bytes())["rows"].values())
    assert run("limits")[1] == run("detect", released / "flows.csv", "--all")[1] == ""
    assert "read-only" in run("add", released / "flows.csv", "--class", "Benign")[1]
    assert "read-only" in run("withdraw", "--yes")[1]
    assert {path: path.read_bytes() for path in folder.glob("*.*")} == before


def test_a_device_in_use_shows_its_latest_rows(reader, folder, device, csv):
    device.add(csv(SPLIT.test[:10]))
    with exclusive(folder, "busy"):
        run = reader("rescind_edge", folder)
        assert "Agent: running" in run("status")[0]
    assert rows(run) == len(SPLIT.devices[0]) + 10
    device.add(csv(SPLIT.test[:20]))
    assert rows(run) == len(SPLIT.devices[0]) + 20


@pytest.mark.parametrize("left_out", ["*-shm", "nothing"])
def test_a_copy_of_a_folder_in_use_is_read_with_its_log(reader, folder, device, csv, left_out):
    device.add(csv(SPLIT.test[:10]))
    copy = shutil.copytree(
        folder, folder.with_name("a?b#"), ignore=shutil.ignore_patterns(left_out)
    )

    assert rows(reader("rescind_edge", copy)) == len(SPLIT.devices[0]) + 10


def test_a_reader_notices_a_writer_that_came_later(folder, csv, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(os, "access", lambda *_, **__: False)
        looking = Device(folder)
    before = sum(looking.status().rows.values())

    command = [sys.executable, "-m", "edge_sdk", "add", csv(SPLIT.test[:10]), "--dir", folder]
    subprocess.run(command, check=True)

    assert sum(looking.status().rows.values()) == before + 10


@pytest.mark.parametrize("served", [False, True])
def test_the_operator_can_look_at_a_fleet(reader, released, tmp_path, served):
    folder = released / "fleet"
    with ExitStack() as stack:
        if served:
            stack.enter_context(closing(Store(folder).database))
            stack.enter_context(exclusive(folder, "busy"))
        run = reader("rescind", folder)

        assert json.loads(run("status", "--json")[0])["serving"] == served
        for command in (
            ["devices"], ["requests"], ["models"], ["classes", "list"], ["acl"],
            ["verify", folder / "receipts/request-1.json"], ["backup", tmp_path / "backup"],
            ["export", 1, "--out", tmp_path / "bundle"],
        ):  # fmt: skip
            assert (command, run(*command)[1]) == (command, "")
        assert "read-only" in run("revoke", "d3")[1]


def test_a_log_is_followed_from_a_folder_that_cannot_be_written(reader, site, tmp_path, request):
    request.addfinalizer((shell := Shell(tmp_path)).close)
    log = write_log(tmp_path / "logs/conn.log", connections(60, "Scan"))
    for folder in (log.parent, site._folder):
        reader("rescind_edge", folder)
    for option in ("--findings", "--all"):
        follower = shell.start(
            f"{' '.join(BOUND)} rescind-edge detect {log} --follow {option} --dir {site._folder}"
        )
        shell.await_output(follower, "10.0.0.66")
        assert shell.stop(follower) == [0]
