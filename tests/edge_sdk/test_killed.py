"""A process that is killed while it makes or migrates a folder leaves nothing in the way."""

import os
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from benchmarks.simulator import Simulator
from coordinator import Coordinator
from coordinator.fleet import enrolment
from edge_sdk import Device, RescindError
from edge_sdk.agent import joining
from edge_sdk.common.storage.files import new_folder, require_empty
from edge_sdk.store.folder import FORMAT, DeviceStore
from protocol.crypto.keys import Identity
from protocol.transport.memory import MemoryBroker

NAMES = ["coordinator.pub", "fleet.db", "receipts"]
BUILD = """
import os, pathlib, sys
from edge_sdk.common.storage.files import new_folder

folder, moves = pathlib.Path(sys.argv[1]), int(sys.argv[2])

def die_before_a_move(event, arguments):
    global moves
    if event == "os.rename" and pathlib.Path(arguments[1]).parent == folder:
        if (moves := moves - 1) < 0:
            os.kill(os.getpid(), 9)
    if event == "shutil.rmtree":
        os.kill(os.getpid(), 9)

sys.addaudithook(die_before_a_move)
with new_folder(folder) as staging:
    (staging / "receipts").mkdir()
    for name in ("fleet.db", "coordinator.pub", "receipts/1.json"):
        (staging / name).write_text("old keys")
    print(flush=True)
    sys.stdin.read()
"""


@pytest.fixture
def home(tmp_path):
    (tmp_path / "home").mkdir()
    return tmp_path / "home"


def building(folder, moves=0):
    """A process that has filled its staging folder, and goes on when its input ends."""
    command = [sys.executable, "-c", BUILD, folder, str(moves)]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert process.stdout.readline()
    return process


def build(folder):
    with new_folder(folder) as staging:
        (staging / "fleet.db").write_text("new keys")


def files(home):
    assert not list(home.rglob(".*"))
    return {str(p.relative_to(home)): p.read_text() for p in home.rglob("*") if p.is_file()}


def killed_in(work):
    """Run `work` in a child, which must die by the function that it is given."""
    if not (child := os.fork()):
        try:
            work(lambda *_: os.kill(os.getpid(), signal.SIGKILL))
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL


@pytest.mark.parametrize(
    ("first", "retry"), [(".", "."), ("a", "a"), ("a/b/c", "a/b/c"), ("a", "other")]
)
def test_the_retry_works_and_wipes_what_a_killed_process_left(home, first, retry):
    with building(home / first) as process:
        process.kill()
    assert list(home.rglob("fleet.db"))
    (home / retry).parent.mkdir(parents=True, exist_ok=True)

    build(home / retry)

    assert files(home) == {str(Path(retry, "fleet.db")): "new keys"}


@pytest.mark.parametrize("moves", [1, 2])
def test_a_kill_between_two_moves_is_undone(home, moves):
    with building(home, moves) as process:
        process.stdin.close()
    assert process.returncode == -signal.SIGKILL
    assert sum((home / name).exists() for name in NAMES) == moves
    assert not (home / "fleet.db").exists()

    build(home)

    assert files(home) == {"fleet.db": "new keys"}


def test_a_folder_that_was_finished_before_the_kill_stays(home):
    with building(home, moves=3) as process:
        process.stdin.close()
    assert process.returncode == -signal.SIGKILL

    with pytest.raises(RescindError, match="not empty"):
        build(home)
    assert list(files(home).values()) == ["old keys"] * 3


@pytest.mark.parametrize("name", [".", "a"])
def test_the_staging_folder_of_a_live_process_is_left_alone(home, name):
    with building(home / name, moves=3) as process:
        require_empty(home / "beside")
        with pytest.raises(RescindError, match="another process"):
            build(home / name)
        process.stdin.close()

    assert sorted(path.name for path in (home / name).glob("[!.]*")) == NAMES


def test_a_hidden_folder_of_somebody_else_is_named_and_kept(home):
    (home / ".rescind-settings").mkdir()
    with pytest.raises(RescindError, match=r"it holds \.rescind-settings"):
        build(home)
    assert (home / ".rescind-settings").exists()


@pytest.mark.parametrize("name", [".", "new"])
@pytest.mark.parametrize("moment", ["admitted", "fetching"])
def test_a_join_that_was_killed_after_its_ticket_was_spent_is_finished(
    simulate, home, name, moment
):
    def join(fleet, ticket, folder):
        link = fleet.broker.connect(ticket.fleet.topics.inbox(ticket.device))
        joining.join(ticket, folder, link, Identity.generate(), timeout=5)

    def doomed(die):
        admission = joining._await_admission
        if moment == "admitted":
            joining._await_admission = lambda *arguments: die(admission(*arguments))
        else:
            joining.Agent = die
        join(Simulator(fleet.folder, seed=2), ticket, home / name)

    fleet = simulate("joined")
    ticket = enrolment.enroll(fleet.store, "new", replace=False, entropy=os.urandom)
    fleet.close()  # no connection to SQLite may cross a fork
    killed_in(doomed)

    with closing(Simulator(fleet.folder, seed=3)) as fleet:
        assert fleet.store.members["new"].invitation.used
        require_empty(home / "beside")
        if moment == "admitted":  # a retry that fails must not lose the keys
            link = MemoryBroker().connect("nobody")
            with pytest.raises(RescindError, match="did not answer"):
                joining.join(ticket, home / name, link, Identity.generate(), timeout=1)
        join(fleet, ticket, home / name)

        assert Device(home / name).status().model == str(fleet.model.version)
        assert DeviceStore(home / name).identity.public == fleet.store.members["new"].keys
        assert not list(home.rglob(".*"))
        with pytest.raises(RescindError, match="not empty"):
            join(fleet, ticket, home / name)


def killed_at(statement, work):
    def doomed(die):
        def connect(*arguments, **options):
            connection = real(*arguments, **options)
            connection.set_trace_callback(lambda sql: sql.startswith(statement) and die())
            return connection

        real, sqlite3.connect = sqlite3.connect, connect
        work()

    killed_in(doomed)


@pytest.mark.parametrize("statement", ["CREATE TABLE places", "PRAGMA user_version =", "COMMIT"])
def test_a_fleets_killed_migration_is_made_again(released, statement):
    def stored():
        with closing(sqlite3.connect(released / "fleet/fleet.db")) as connection:
            return connection.execute("PRAGMA user_version").fetchone(), set(connection.iterdump())

    before = stored()
    killed_at(statement, lambda: Coordinator(released / "fleet"))
    assert stored() == before

    assert Coordinator(released / "fleet").alerts() == []
    assert stored()[0] == (4,)
    assert stored()[1] > before[1]


@pytest.mark.parametrize("statement", ["INSERT OR IGNORE", "PRAGMA user_version =", "COMMIT"])
def test_a_killed_migration_is_made_again(released, statement):
    def run(sql):
        with closing(sqlite3.connect(folder / "device.db", isolation_level=None)) as connection:
            return connection.execute(sql).fetchall()

    folder = released / "devices/d3"
    ((digest, label),) = run("SELECT digest, label FROM rows WHERE withdrawal = '' LIMIT 1")
    flow = f"digest = x'{digest.hex()}'"
    ((held,),) = run(f"SELECT total(copies) FROM rows WHERE withdrawal = '' AND NOT {flow}")
    run(f"UPDATE rows SET withdrawal = 'open' WHERE {flow}")
    run(  # the same flow under another label, as 0.1.0 let it in
        f"INSERT INTO rows SELECT digest, {int(not label)}, numbers, words, 1, 0, '', 0 "
        f"FROM rows WHERE {flow}"
    )

    killed_at(statement, lambda: Device(folder))

    assert run("PRAGMA user_version") == [(1,)]
    assert sum(Device(folder).status().rows.values()) == held
    assert run("PRAGMA user_version") == [(FORMAT,)]
    assert run(f"SELECT withdrawal FROM withdrawn WHERE {flow}") == [("open",)]
