"""Tokens, the doorkeeper and the change log, without a server."""

import os
from datetime import timedelta

import pytest
from typer.testing import CliRunner

from coordinator import Coordinator
from coordinator.access.changes import Author, ChangeLog
from coordinator.access.tokens import Tokens, digest
from coordinator.cli.commands import rescind
from coordinator.http.bodies import Train
from coordinator.http.clerk import Caller, Clerk
from coordinator.http.desk import Desk
from coordinator.http.doorkeeper import (
    CALLS_A_SECOND,
    MOST_CALLS_AT_ONCE,
    MOST_WRONG_TOKENS,
    Doorkeeper,
)
from coordinator.http.operations import OPERATIONS
from coordinator.http.refusals import Refused
from coordinator.service.monitoring import metrics
from coordinator.store.folder import Store
from coordinator.store.records import now
from protocol.errors import InvalidInput, NotFound, WrongState

CALLER = Caller(Author("script", "operator", "API"), "its secret")


@pytest.fixture
def store(tmp_path):
    Coordinator.create(tmp_path / "fleet", classes=["Scan"], broker="embedded")
    return Store(tmp_path / "fleet")


def status_of(call, *arguments):
    try:
        call(*arguments)
    except Refused as refusal:
        return refusal.status
    return 200


def test_a_tokens_name_is_plain_and_its_own(store):
    tokens = Tokens(store.database)
    tokens.add("ops@plant-7", "viewer")
    with pytest.raises(WrongState, match="already"):
        tokens.add("ops@plant-7", "operator")
    with pytest.raises(InvalidInput, match="cannot name"):
        tokens.add("<b>", "viewer")
    with pytest.raises(NotFound):
        tokens.revoke("nobody")
    assert [(token.name, token.role) for token in tokens.values()] == [("ops@plant-7", "viewer")]


def test_a_backup_holds_the_tokens_and_the_log(store, tmp_path):
    with ChangeLog(store.database).entry(Author.at_the_shell(), "add_token", {"name": "a"}):
        secret = Tokens(store.database).add("a", "viewer")
    Coordinator(store.folder).backup(tmp_path / "copy")

    Coordinator.restore(tmp_path / "copy", tmp_path / "again", receipts=[store.folder / "receipts"])

    database = Store(tmp_path / "again").database
    assert Tokens(database).find(digest(secret)).name == "a"
    assert [change.in_words() for change in ChangeLog(database).latest(0, 9)] == ["a"]


def test_guessing_shuts_an_address_out_for_a_minute_but_not_those_at_work(store):
    tokens, clock = Tokens(store.database), [0]
    known, fresh = tokens.add("known", "viewer"), tokens.add("fresh", "viewer")
    identify = Doorkeeper(tokens, lambda: clock[0]).identify
    identify(known, "here")
    assert {status_of(identify, "stale", "here") for _ in range(99)} == {401}

    guesses = [status_of(identify, f"guess {n}", "here") for n in range(MOST_WRONG_TOKENS)]

    assert guesses == [401] * (MOST_WRONG_TOKENS - 1) + [429]
    assert [status_of(identify, secret, "here") for secret in (known, fresh)] == [200, 429]
    assert status_of(identify, "guess", "there") == 401
    clock[0] += 60
    assert status_of(identify, fresh, "here") == 200


def test_a_flooding_token_is_slowed_and_no_other(store):
    tokens, clock = Tokens(store.database), [0]
    keeper = Doorkeeper(tokens, lambda: clock[0])
    flooder, other = (keeper.identify(tokens.add(name, "viewer"), "here") for name in "ab")

    def admitted(token):
        return [status_of(keeper.admit, token, "viewer") for _ in range(999)].count(200)

    assert admitted(flooder) == pytest.approx(MOST_CALLS_AT_ONCE, abs=1)
    clock[0] += 1
    assert admitted(flooder) == pytest.approx(CALLS_A_SECOND, abs=1)
    assert admitted(other) == pytest.approx(MOST_CALLS_AT_ONCE, abs=1)


def test_without_a_key_an_equal_call_is_a_repeat_while_the_first_is_under_way(store):
    def train(**choices):
        return clerk.perform(CALLER, OPERATIONS["train"], Train(**choices)).number

    clerk = Clerk(store.folder, "auto")
    assert [train(), train(), train(hold=True)] == [1, 1, 2]
    with store.runs.edit(1) as run:
        run.state = "failed"
    assert train() == 3


def test_a_change_that_was_cut_short_is_logged_and_not_made_twice(store, monkeypatch):
    def train_and_die(self, **choices):
        Coordinator.train(self, wait=False)
        raise SystemExit

    clerk = Clerk(store.folder, "auto")
    with monkeypatch.context() as patched, pytest.raises(SystemExit):  # noqa: PT012
        patched.setattr(Desk, "train", train_and_die)
        clerk.perform(CALLER, OPERATIONS["train"], Train(), "key")

    with pytest.raises(WrongState, match="cut short"):
        clerk.perform(CALLER, OPERATIONS["train"], Train(), "key")

    assert len(store.runs) == 1
    assert [change.outcome for change in ChangeLog(store.database).latest(0, 9)] == ["unfinished"]


def test_a_due_date_shows_in_the_status_and_the_metrics_as_it_nears(store):
    coordinator, today = Coordinator(store.folder), now().date()
    coordinator.enroll("near", "far", into=store.folder.parent)
    for name, days in (("near", 3), ("far", 30)):
        coordinator.forget(devices=[name], due=today + timedelta(days), wait=False)

    status = CliRunner().invoke(rescind, ["status", "--dir", str(store.folder)]).output
    measured = metrics(store, list, os.getpid()).decode()

    assert f"or overdue: request 1 ({today + timedelta(3)})\n" in status
    assert "rescind_requests_due_soon 1.0" in measured
    assert measured.count("rescind_request_due_timestamp_seconds{") == 2
