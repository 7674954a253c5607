"""Each sensor's stock rotation, in any order and with the follower stopped at any point."""

import gzip
import itertools
import os
import shutil
import tempfile
from pathlib import Path

import msgspec
import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from edge_sdk.common.readers.following import tail
from edge_sdk.common.readers.following.pieces import Pieces
from edge_sdk.common.readers.following.tail import Cursor, Tail
from edge_sdk.common.readers.lines import refuse
from edge_sdk.common.readers.sensors.connections import CATEGORICAL, NUMERIC
from protocol.model.encoder import Schema
from tests.sensors import ZEEK_HEADING, connections

SCHEMA = Schema(NUMERIC, CATEGORICAL, "label")
FLOWS = connections(2000, "Benign", "Scan")


class Site:
    """A sensor, whatever rotates its log, and a follower."""

    def __init__(self, root, form="tsv", appends=True):
        self.root, self.form, self.appends = Path(root), form, appends
        self.log = self.root / "current/conn.log"
        self.written, self.seen, self.rest = 0, [], b""
        self.turns, self.cursors, self.tail = itertools.count(1), None, None
        self.log.parent.mkdir()
        self.open()
        self.poll()

    def open(self):
        self.file = open(self.log, "ab" if self.appends else "wb", buffering=0)  # noqa: SIM115
        self.put(ZEEK_HEADING.encode() * (self.form == "tsv"))

    def put(self, data):
        self.file.write(data)
        self.stamp(self.file.fileno())

    def stamp(self, file):
        """The file system's clock is too coarse for steps that follow each other at once."""
        os.utime(file, ns=(now := 1_700_000_000 * 10**9 + next(self.turns) * 10**10, now))

    def write(self, count=3):
        lines = (getattr(flow, self.form)() for flow in FLOWS[self.written : self.written + count])
        self.put(self.rest + "".join(lines).encode())
        self.written, self.rest = self.written + count, b""

    def write_many(self):
        self.write(40)

    def write_half(self):
        line = getattr(FLOWS[self.written], self.form)().encode()
        self.put(self.rest + line[:-20])
        self.written, self.rest = self.written + 1, line[-20:]

    def pack(self, path):
        packed = path.with_name(f"{path.name}.gz")
        packed.write_bytes(gzip.compress(path.read_bytes()))
        shutil.copystat(path, packed)
        path.unlink()

    def copy(self):
        copied = shutil.copy(self.log, self.log.with_name(f"conn.log.{next(self.turns)}"))
        self.stamp(copied)
        os.truncate(self.log, 0)
        self.stamp(self.log)
        return copied

    def copy_and_pack(self):
        self.pack(self.copy())

    def rename(self, target=None):
        self.write(0)
        renamed = self.log.rename(target or self.log.with_name(f"conn.log.{next(self.turns)}"))
        self.file.close()
        self.open()
        return renamed

    def rename_and_pack(self):
        self.pack(self.rename())

    def archive(self):
        (day := self.root / "2026-03-02").mkdir(exist_ok=True)
        self.pack(self.rename(day / f"conn.{next(self.turns):02}:00:00-10:00:00.log"))

    def move_the_folder(self):
        """As zeekctl does at a stop."""
        self.write(0)
        self.file.close()
        moved = self.log.parent.rename(self.root / "post-terminate")
        self.poll() if self.tail else None
        (day := self.root / "2026-03-02").mkdir(exist_ok=True)
        for path in moved.iterdir():
            path = path.rename(day / f"conn.{next(self.turns)}.log{'.gz' * (path.suffix == '.gz')}")
            path.suffix == ".gz" or self.pack(path)
        moved.rename(self.log.parent)
        self.open()

    def poll(self):
        if not self.tail:
            self.tail = Tail(self.log, self.cursors)
            self.reader = Pieces(SCHEMA, refuse, self.tail)
        while batches := [list(self.reader.batches(piece)) for piece in self.tail.poll()]:
            self.seen += (o.flow_id for each in batches for batch in each for o in batch.origins)

    def stop(self):
        if self.tail:
            saved = msgspec.msgpack.encode(self.tail.cursors)
            self.cursors = msgspec.msgpack.decode(saved, type=list[Cursor])
            self.tail = self.tail.close()

    def missed(self, *steps):
        """After these steps and one more flow. None may come twice."""
        for step in (*steps, "write", "poll", "poll", "stop"):
            getattr(self, step)()
        self.file.close()
        assert len(self.seen) == len(set(self.seen))
        return sorted(set(range(self.written)) - {int(each[1:]) for each in self.seen})


@pytest.fixture(autouse=True)
def _search_at_each_poll(monkeypatch):
    monkeypatch.setattr(tail, "_SEARCH_SECONDS", 0)


ROTATIONS = ["copy", "copy_and_pack", "rename", "rename_and_pack", "archive", "move_the_folder"]


@pytest.mark.parametrize("form", ["tsv", "json"])
@pytest.mark.parametrize("follower", ["poll", "stop"])
@pytest.mark.parametrize("rotation", ROTATIONS)
def test_a_rotation_in_mid_line_loses_nothing(tmp_path, rotation, follower, form):
    turn = "write", "poll", follower, "write", "write_half", rotation, "write"
    assert Site(tmp_path, form).missed(*turn, *turn, "poll", "stop") == []


@pytest.mark.parametrize("follower", ["poll", "stop"])
def test_a_writer_that_keeps_its_place_in_a_truncated_file_loses_nothing(tmp_path, follower):
    turn = "write_many", "poll", follower, "write", "copy", "write"
    assert Site(tmp_path, appends=False).missed(*turn, *turn) == []


@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.sampled_from(["tsv", "json"]),
    st.lists(
        st.sampled_from([*ROTATIONS, *["write", "write_many", "write_half", "poll", "stop"] * 2]),
        max_size=20,
    ),
)
@example("tsv", ["write", "rename_and_pack", "poll", "copy"])
@example("tsv", ["move_the_folder", "stop", "poll", "write_many", "rename_and_pack", "poll"])
@example("tsv", ["rename_and_pack", "write_many", "poll", "stop", "copy", "poll"])
@example("json", ["write_half", "copy_and_pack", "move_the_folder"])
def test_no_order_of_rotations_loses_more_than_a_torn_line_that_it_reports(caplog, form, steps):
    caplog.clear()
    with tempfile.TemporaryDirectory() as root:
        missed = Site(root, form).missed(*steps)
    assert len(missed) <= min(steps.count("write_half"), caplog.text.count(" cut "))


@pytest.mark.parametrize("follower", ["poll", "stop"])
def test_a_log_that_is_emptied_without_a_copy_is_reported_as_a_gap(tmp_path, caplog, follower):
    site = Site(tmp_path)
    site.lose = lambda: site.copy().unlink()
    assert site.missed("write", "poll", follower, "write", "lose") == [3, 4, 5]
    assert "has a gap" in caplog.text


def test_a_follower_that_starts_on_a_truncated_log_takes_its_heading_from_the_copy(tmp_path):
    site = Site(tmp_path)
    site.forget = lambda: setattr(site, "cursors", None)
    assert site.missed("write", "poll", "stop", "copy_and_pack", "write", "forget") == []
