"""A log that is followed while it grows, rotates and is cut."""

import shutil
import threading
import time
from contextlib import closing

import pytest

from edge_sdk import Device
from edge_sdk.common.readers.following.tail import Tail
from edge_sdk.common.storage.layout import MODEL_FILE
from edge_sdk.detection import following
from protocol.errors import RescindError
from tests.support import DATASET

HEADER = ",".join([*DATASET.schema.numeric, *DATASET.schema.categorical, "flow_id"]) + "\n"


def row(number):
    return f"{number}," * len(DATASET.schema.numeric) + f"tcp,{number}\n"


def append(path, text):
    with open(path, "a") as file:
        file.write(text)


@pytest.fixture
def log(tmp_path, monkeypatch):
    monkeypatch.setattr(following, "_POLL_SECONDS", 0.005)
    (tmp_path / "logs").mkdir()
    append(path := tmp_path / "logs" / "flows.csv", HEADER)
    return path


def take(device, log, count):
    """The next flows' numbers, as a follower gives them that is then stopped."""
    stop, taken = threading.Event(), []
    for detection in device.follow(log, stop):
        taken.append(int(detection.flow_id))
        if len(taken) >= count:
            stop.set()
    return taken


def test_a_hundred_renames_under_a_steady_writer_lose_and_repeat_nothing(device, log):
    def write():
        for turn in range(101):
            with open(log, "a", buffering=1) as file:
                file.write(HEADER * bool(turn))
                for number in range(20 * turn + 1, 20 * turn + 21):
                    file.write(row(number))
                    time.sleep(0.0003)
                    if number % 20 == 17 and turn < 100:  # the writer reopens only a little later
                        log.rename(log.with_name(f"flows.csv.{turn}"))

    append(log, row(0))
    writer, stop, taken = threading.Thread(target=write), threading.Event(), []
    for detection in device.follow(log, stop):
        taken.append(int(detection.flow_id))
        if len(taken) == 1:
            writer.start()
        if taken[-1] == 2020:
            threading.Timer(0.3, stop.set).start()
    writer.join()
    assert sorted(taken) == list(range(2021))


def polled(tail):
    return [int(line) for piece in tail.poll() for line in piece.data.split()]


@pytest.mark.parametrize("polls_between", [False, True])
def test_copy_and_truncate_loses_and_repeats_nothing(tmp_path, polls_between):
    log, taken = tmp_path / "conn.log", []
    log.touch()
    with closing(Tail(log, None)) as tail:
        for turn in range(50):
            append(log, f"{3 * turn}\n{3 * turn + 1}\n")
            taken += polled(tail)
            append(log, f"{3 * turn + 2}\n")  # found only in the copy
            shutil.copy(log, tmp_path / f"conn.log.{turn}")
            taken += polled(tail) if polls_between else []
            log.write_text("")
        taken += polled(tail)
    assert sorted(taken) == list(range(150))


def test_a_half_written_line_waits_and_a_rewritten_file_starts_over(tmp_path):
    append(log := tmp_path / "conn.log", "1\n2")
    with closing(Tail(log, None)) as tail:
        assert polled(tail) == [1]
        append(log, "3\n")
        assert polled(tail) == [23]
        log.write_text("456\n789\n")
        assert polled(tail) == [456, 789]


def test_a_restart_goes_on_where_it_stopped_also_after_a_rotation(folder, log):
    append(log, row(1) + row(2))
    assert take(Device(folder), log, 2) == [1, 2]
    append(log, row(3))
    log.rename(log.with_name("flows.2026-01-01-00-00-00.csv"))
    append(log, HEADER + row(4))
    assert take(Device(folder), log, 2) == [3, 4]


def test_a_new_model_is_taken_up_between_two_flows(templates, folder, log):
    trained = (folder / MODEL_FILE).rename(folder / "next")
    shutil.copy(templates / "joined/devices/d0" / MODEL_FILE, folder)
    append(log, row(1))
    with closing(Device(folder).follow(log, threading.Event())) as flows:
        first = next(flows)
        trained.rename(folder / MODEL_FILE)
        append(log, row(2))
        assert [(f.flow_id, f.model) for f in (first, next(flows))] == [("1", "1.1"), ("2", "1.2")]
        with pytest.raises(RescindError, match="being followed already"):
            next(Device(folder).follow(log, threading.Event()))
