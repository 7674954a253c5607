"""What a wipe writes, as the system sees it, and what it needs."""

import os
import re
import shutil
import subprocess
import sys
import threading
from types import SimpleNamespace

import pytest

from coordinator.demo.datasets import synthetic_dataset
from edge_sdk.common.diagnosis import disk
from edge_sdk.store.folder import DeviceStore
from protocol.errors import StorageFault
from tests.places import HOST, placed, records
from tests.support import require

ROWS = placed(synthetic_dataset(6000, seed=57).flows, HOST)
PROGRAM = """
import sys
from pathlib import Path
from msgspec.structs import replace
from edge_sdk.store import erasing
from edge_sdk.store.folder import DeviceStore
from protocol.receipts.selector import Selector
store = DeviceStore(Path(sys.argv[1]))
"""
WIPES = {
    "all": "store.wipe()",
    "an address": f"erasing.erase(store, Selector.of(bytes(16), ['{HOST}']), store.clock())",
    "withdrawn": "with store.change(): store.rows.delete_withdrawn('w')",
}


@pytest.mark.parametrize("what", WIPES)
def test_a_wipe_writes_deleted_rows_nowhere_but_for_scraps_in_its_own_log(
    folder, device, tmp_path, what
):
    require(shutil.which("strace"), "strace")
    device.add(records(ROWS))
    store, trace = DeviceStore(folder), tmp_path / "trace"
    store.rows.quarantine_all("w" if what == "withdrawn" else "")
    store.database.scrub(rebuild=False)
    watch = ["strace", "-f", "-y", "-xx", "-s", "70000", "-e", "trace=write,pwrite64", "-o", trace]
    program = f"{PROGRAM}\n{WIPES[what]}\nstore.scrub()"

    subprocess.run([*watch, sys.executable, "-c", program, folder], check=True)

    written = {}
    for file, data in re.findall(r'<([^>]*)>(?:\(deleted\))?, "([^"]*)"', trace.read_text()):
        name, content = (bytes.fromhex(each.replace("\\x", "")) for each in (file, data))
        written.setdefault(os.fsdecode(name), bytearray()).extend(content)
    needles = [numbers.astype("<f4").tobytes() for numbers in ROWS.numbers[::40]]
    found = {name: sum(each in data for each in needles) for name, data in written.items()}
    # A page that stays is logged with whatever old copies SQLite has left in its unused part.
    assert found.pop(f"{folder}/device.db-wal") <= (
        len(needles) // 10 if what == "an address" else 0
    )
    assert not any(found.values())
    stored = b"".join(file.read_bytes() for file in folder.glob("device.db*"))
    assert not any(each in stored for each in needles)
    print()


def test_a_wipe_waits_for_another_programs_checkpoint(folder):
    stores, stop = [DeviceStore(folder) for _ in range(2)], threading.Event()

    def write():
        while not stop.is_set():
            with stores[1].change():
                pass
            stores[1].database.execute("PRAGMA wal_checkpoint(PASSIVE)")
            stop.wait(0.002)

    (writer := threading.Thread(target=write)).start()
    try:
        for _ in range(20):
            stores[0].scrub()
    finally:
        stop.set()
        writer.join()
    assert stores[0].state.revision > 0


def test_a_wipe_that_lacks_the_room_says_so_and_so_does_the_doctor(folder, monkeypatch):
    store = DeviceStore(folder)
    monkeypatch.setattr(type(store.database), "size", 2**40)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2**39))

    with pytest.raises(StorageFault, match=r"a wipe needs [\d,]+ free bytes"):
        store.scrub()
    assert disk(folder, store.database).verdict == "broken"
