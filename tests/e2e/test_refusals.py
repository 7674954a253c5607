"""A command that cannot be carried out says why in one line, and changes nothing."""

import shutil
import sqlite3
from contextlib import closing

import pytest

from benchmarks.simulator import reconfigure
from coordinator.fleet.embedded_broker import free_address


@pytest.fixture(autouse=True)
def _unchanged_fleet(templates, tmp_path):
    def contents():
        with closing(sqlite3.connect(tmp_path / "fleet" / "fleet.db")) as database:
            return list(database.iterdump()), sorted(tmp_path.iterdir())

    shutil.copytree(templates / "trained" / "fleet", tmp_path / "fleet")
    reconfigure(tmp_path, broker=free_address())
    before = contents()
    yield
    assert contents() == before


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("serve --dir fleet", "cannot use the broker at mqtt://127.0.0.1"),
        ("forget --device d0 nobody --yes --dir fleet", "there is no device 'nobody'"),
        ("forget --class Nothing --yes --dir fleet", "'Nothing'"),
        ("forget --class Benign --yes --dir fleet", "the last benign class"),
        ("forget --class Scan --method subtract --yes --dir fleet", "cannot serve this request"),
        ("forget --device d0 --dir fleet", "add --yes"),
        ("train --dir fleet", "start `rescind serve`"),
        ("retry 7 --dir fleet", "there is no request 7"),
        ("enroll fresh d0 --dir fleet", "d0 has joined already"),
        ("enroll ../outside --dir fleet", "cannot name a device"),
        ("status --dir nowhere", "not a fleet folder"),
        ("init other --data missing.csv", "cannot read missing.csv"),
        ("init fleet --data missing.csv", "already exists"),
    ],
)
def test_bad_input_gets_one_line(shell, line, cause):
    assert cause in shell.refusal(f"rescind {line}")


def test_forget_needs_one_kind_of_subject(shell):
    usage = shell.run("rescind forget --device d0 --class Scan --dir fleet", status=2).stderr
    assert "either --device" in usage


def test_a_dry_run_only_says_what_would_go(shell):
    said = shell.run("rescind forget --device d0 d1 --dry-run --dir fleet").stdout
    assert said.startswith("d0, d1 would leave the model and the fleet")


def test_rescind_without_its_extra_names_the_install_command(shell):
    absent = "sys.modules.update(dict.fromkeys(['torch', 'onnx', 'onnxscript', 'rich', 'amqtt']))"
    program = f"import sys; {absent}; from coordinator.cli import main; main()"

    assert "pip install '.[coordinator]'" in shell.refusal(f'python -c "{program}" status')
