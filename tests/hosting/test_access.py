"""Tokens, authentication and the change log, without a server."""

import os
from datetime import timedelta

import pytest
from typer.testing import CliRunner

from coordinator import Coordinator
from coordinator.cli.commands import rescind
from coordinator.operations.executor import Executor
from coordinator.operations.refusals import Refused
from coordinator.operations.setup import Revoke
from coordinator.operations.training import Train
from coordinator.server.auth import (
    CALLS_A_SECOND,
    MOST_CALLS_AT_ONCE,
    MOST_WRONG_TOKENS,
    Authenticator,
)
from coordinator.status.concerns import KINDS
from coordinator.status.monitoring import metrics
from coordinator.store.changes import Author, ChangeLog
from coordinator.store.folder import Store
from coordinator.store.records import now
from coordinator.store.tokens import Tokens, digest
from protocol.errors import InvalidInput, NotFound, WrongState

SCRIPT = Author("script", "operator", "API")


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
    with ChangeLog(store.database).entry(Author.owner("shell"), "add_token", {"name": "a"}):
        secret = Tokens(store.database).add("a", "viewer")
    Coordinator(store.folder).backup(tmp_path / "copy")

    Coordinator.restore(tmp_path / "copy", tmp_path / "again", receipts=[store.folder / "receipts"])

    database = Store(tmp_path / "again").database
    assert Tokens(database).find(digest(secret)).name == "a"
    assert [change.in_words() for change in ChangeLog(database).latest(0, 9)] == ["a"]


def test_guessing_shuts_an_address_out_for_a_minute_but_not_those_at_work(store):
    tokens, clock = Tokens(store.database), [0]
    known, fresh = tokens.add("known", "viewer"), tokens.add("fresh", "viewer")
    identify = Authenticator(tokens, lambda: clock[0]).identify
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
    keeper = Authenticator(tokens, lambda: clock[0])
    flooder, other = (keeper.identify(tokens.add(name, "viewer"), "here") for name in "ab")

    def admitted(token):
        return [status_of(keeper.admit, token, "viewer") for _ in range(999)].count(200)

    assert admitted(flooder) == pytest.approx(MOST_CALLS_AT_ONCE, abs=1)
    clock[0] += 1
    assert admitted(flooder) == pytest.approx(CALLS_A_SECOND, abs=1)
    assert admitted(other) == pytest.approx(MOST_CALLS_AT_ONCE, abs=1)


def test_without_a_key_an_equal_call_is_a_repeat_while_the_first_is_under_way(store):
    def train(**choices):
        return executor.run_once(Train(**choices), "its secret").number

    executor = Executor.open(store.folder, SCRIPT)
    assert [train(), train(), train(hold=True)] == [1, 1, 2]
    with store.runs.edit(1) as run:
        run.state = "failed"
    assert train() == 3


def test_a_change_that_was_cut_short_is_logged_and_not_made_twice(store, monkeypatch):
    def train_and_die(self, context, train=Train.run):
        train(self, context)
        raise SystemExit

    executor = Executor.open(store.folder, SCRIPT)
    with monkeypatch.context() as patched, pytest.raises(SystemExit):  # noqa: PT012
        patched.setattr(Train, "run", train_and_die)
        executor.run_once(Train(), "its secret", "key")

    with pytest.raises(WrongState, match="cut short"):
        executor.run_once(Train(), "its secret", "key")

    assert len(store.runs) == 1
    assert [change.outcome for change in ChangeLog(store.database).latest(0, 9)] == ["unfinished"]


def test_a_due_date_shows_in_the_status_and_the_metrics_as_it_nears(store):
    coordinator, today = Coordinator(store.folder), now().date()
    coordinator.enroll("near", "far", into=store.folder.parent)
    for name, days in (("near", 3), ("far", 30)):
        coordinator.forget(devices=[name], due=today + timedelta(days), wait=False)

    status = CliRunner().invoke(rescind, ["status", "--dir", str(store.folder)]).output
    measured = metrics(store, list, os.getpid()).decode()

    assert f"or overdue: 1 ({today + timedelta(3)}). See" in status
    assert "rescind_requests_due_soon 1.0" in measured
    assert measured.count("rescind_request_due_timestamp_seconds{") == 2


def test_a_call_from_python_is_logged_and_a_refused_one_is_not(store):
    coordinator = Coordinator(store.folder)
    coordinator.enroll("north", into=store.folder.parent)
    coordinator.forget(devices=["north"], dry_run=True)
    with pytest.raises(NotFound):
        coordinator.revoke("nobody")
    coordinator.forget(devices=["north"], wait=False)

    logged = [(c.author.by, c.action, c.in_words()) for c in store.changes.latest(0, 9)]
    assert logged == [("Python", "forget", "north; request 1"), ("Python", "enroll", "north")]


def test_the_executor_itself_refuses_a_role_that_is_too_small(store):
    executor = Executor.open(store.folder, Author("guest", "viewer", "API"))

    assert status_of(executor.run, Revoke(["north"])) == 403


def test_the_status_the_report_and_the_metrics_tell_the_same_concerns(store, tmp_path):
    coordinator = Coordinator(store.folder)
    coordinator.enroll("north", into=tmp_path)
    coordinator.forget(devices=["north"], due=now().date(), wait=False)
    coordinator.report(tmp_path / "report.html")

    kinds = [concern.kind for concern in coordinator.status().concerns]
    printed = CliRunner().invoke(rescind, ["status", "--dir", str(store.folder)]).output
    measured = metrics(store, list, os.getpid()).decode()

    assert kinds == ["stopped", "due", "model", "open"]
    for kind in kinds:
        assert KINDS[kind].heading in printed
        assert KINDS[kind].heading in (tmp_path / "report.html").read_text()
        assert f'rescind_concerns{{kind="{kind}"}} 1.0' in measured
