"""A withdrawal takes what was asked and confirmed, and its rows do not come back unnoticed."""

import json
import subprocess
import sys

import numpy as np
import pytest
from msgspec.structs import replace

from edge_sdk import Device, RescindError, verify
from edge_sdk.cli import withdrawal as command
from edge_sdk.common.readers.flows import Batch
from edge_sdk.common.storage.files import exclusive
from edge_sdk.store import withdrawing
from edge_sdk.store.folder import DeviceStore
from tests.places import unplaced
from tests.support import SPLIT

HELD, NEW = SPLIT.devices[0], SPLIT.devices[1]


def ask(store, flows):
    return withdrawing.withdraw_rows(store, [Batch("rows", flows, list(range(len(flows))))])


def serve(store, name):
    """What the agent does with a receipt."""
    store.wipe_withdrawn(name)
    with store.withdrawals.edit(name) as pending:
        pending.state = "deployed"


def total(device):
    return sum(device.status().rows.values())


def withdraw(folder, *arguments, **streams):
    command = [sys.executable, "-m", "edge_sdk", "withdraw", "--timeout", "0", "--dir", folder]
    with exclusive(folder, "busy"):  # as if another process ran the agent
        return subprocess.run([*command, *arguments], capture_output=True, check=False, **streams)


@pytest.fixture
def store(folder):
    return DeviceStore(folder)


@pytest.mark.parametrize(
    ("answer", "goes_ahead"),
    [(b"n\n", False), (b"\n", False), (b"\xffyes", False), (b" YES\r\n", True), (b"", False)],
)
def test_a_piped_answer_is_honoured(folder, device, answer, goes_ahead):
    result = withdraw(folder, input=answer)

    assert f"this device, its {len(HELD):,} flows and its model?".encode() in result.stderr
    assert (b"nobody is there to confirm" in result.stderr) == (answer == b"")
    assert (result.returncode, len(device.status().withdrawals)) == (1, goes_ahead)
    assert total(device) == (0 if goes_ahead else len(HELD))


@pytest.mark.parametrize("piped", [True, False])
def test_rows_on_standard_input_are_no_answer(folder, device, csv, piped):
    with csv(HELD[:5]).open("rb") as file:
        source = {"input": file.read()} if piped else {"stdin": file}
        result = withdraw(folder, "--rows", "/dev/stdin", **source)

    assert b"nobody is there to confirm" in result.stderr
    assert total(device) == len(HELD)


def test_a_dry_run_counts_every_copy_and_changes_nothing(edge, folder, device, csv):
    device.add(csv(NEW[np.zeros(1190, np.int64)]))
    before, arguments = device.status(), ("withdraw", "--dry-run", "--dir", folder)

    assert "would withdraw and wipe 1,190 flows" in edge(*arguments, "--rows", csv(NEW[:1])).out
    whole = edge(*arguments, "--json")
    assert (whole.status, json.loads(whole.out)) == (0, {"flows": len(HELD) + 1190})
    assert device.status() == before
    assert device.add(csv(NEW[:1])) == unplaced(rows=0, known=1, forgotten=0)


def test_the_result_has_the_count_and_says_what_the_receipt_says(simulate, edge, csv, monkeypatch):
    fleet = simulate(withdrawal_method="subtract")
    folder = fleet.devices["d0"].folder
    await_receipt = Device._await_receipt
    monkeypatch.setattr(Device, "_await_receipt", lambda *a: fleet.settle() or await_receipt(*a))
    arguments = ("withdraw", "--rows", csv(HELD[:40]), "--yes", "--dir", folder)
    with exclusive(folder, "busy"):  # the simulator runs the agent
        report = json.loads(edge(*arguments, "--json").out)
        repeated = edge(*arguments).out
        found = verify(report["receipt"], folder / "coordinator.pub")
        said = []
        for strength, shown in ("exact", True), ("approximate", False), ("suppressed", True):
            removal = replace(found.removal, strength=strength, forgetting_shown=shown)
            stated = replace(found, forgetting_shown=shown, removal=removal)
            monkeypatch.setattr(command, "verify", lambda *_, stated=stated: stated)
            said.append(edge(*arguments).out)

    assert (report["flows"], report["forgetting_shown"]) == (40, found.forgetting_shown)
    assert repeated.startswith("Withdrawn and wiped earlier.")
    assert report["receipt"] in repeated
    assert ["forgetting shown" in line for line in said] == [True, False, False]
    assert "suppressed" in said[2]


@pytest.mark.parametrize("label", [None, "Flood", "Benign"])
@pytest.mark.parametrize("again", [False, True])
def test_nothing_brings_a_flow_back_while_its_request_is_open(device, store, csv, label, again):
    ask(store, HELD[:10])
    twice = csv(HELD[np.arange(20) % 10])
    alert = next(device.detect(twice, keep_benign=True)).id

    added = device.add(twice, label=label, again=again)
    assert replace(added, called_attacks=0) == unplaced(0, 0, 0, withdrawn=20)
    with pytest.raises(RescindError, match="1 of these flows was withdrawn"):
        device.label([alert], "Benign", again=again)
    with store.rows.staged([(HELD[:10], np.zeros(10, np.int64))]) as staged, store.change():
        assert store.rows.merge(staged) == 0
    assert (total(device), store.rows.total()) == (len(HELD) - 10, len(HELD))


def test_after_its_receipt_a_flow_comes_back_only_on_purpose(edge, folder, device, store, csv):
    serve(store, first := ask(store, HELD[:10]))
    stored = b"".join(path.read_bytes() for path in folder.glob("device.db*"))
    assert not any(row.tobytes() in stored for row in HELD.numbers[:10])

    added = edge("add", csv(HELD[:12]), "--dir", folder).out
    assert "0 rows added, 2 held already, 10 left out as withdrawn" in added
    alert = next(device.detect(csv(HELD[:1]), keep_benign=True)).id
    labelling = ("label", alert, "--class", "Benign", "--dir", folder)
    assert "was withdrawn" in edge(*labelling).err
    assert total(device) == len(HELD) - 10

    assert edge(*labelling, "--again").status == 0
    assert "4 rows added, 1 held" in edge("add", csv(HELD[:5]), "--again", "--dir", folder).out
    assert device.add(csv(HELD[:10])) == unplaced(0, 5, 0, withdrawn=5)
    store.wipe_withdrawn(first)  # its receipt may arrive twice
    assert total(device) == len(HELD) - 5
    assert store.withdrawals[ask(store, HELD[:10])].withdrawal.rows == 5


def test_a_wipe_keeps_no_digest(folder, store):
    serve(store, ask(store, HELD[:10]))
    store.wipe()

    stored = b"".join(path.read_bytes() for path in folder.glob("device.db*"))
    assert not any(digest in stored for digest in store.rows.digests(HELD[:10]))


def test_withdrawals_keep_the_order_in_which_they_were_made(device, store):
    made = [ask(store, HELD[place : place + 1]) for place in range(12)]
    made.append(withdrawing.withdraw_device(store))
    for request, name in enumerate(reversed(made), 1):
        with store.withdrawals.edit(name) as pending:
            pending.request = request

    assert [pending.withdrawal.id for pending in store.open_withdrawals()] == made
    assert [pending.withdrawal.id for pending in device.status().withdrawals] == made
    assert ask(store, HELD[2:7]) == made[6]


def test_withdrawing_the_device_covers_the_rows_of_open_withdrawals_too(store):
    def covered(name):
        encoder = store.model().encoder
        sides = (store.rows.examples(encoder, withdrawal=name, held_out=h) for h in (False, True))
        return sum(map(len, sides))

    serve(store, ask(store, HELD[:10]))
    rows, whole = ask(store, HELD[10:110]), withdrawing.withdraw_device(store)

    assert store.withdrawals[whole].withdrawal.rows == len(HELD) - 10
    assert (covered(rows), covered(whole)) == (100, len(HELD) - 10)
    serve(store, rows)
    assert store.rows.total() == len(HELD) - 110
