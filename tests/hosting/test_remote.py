"""Commands with --url behave as they do on the folder."""

import inspect
import re

import pytest
from msgspec.structs import fields
from typer.main import get_command
from typer.testing import CliRunner

from coordinator import Coordinator
from coordinator.cli.commands import rescind
from coordinator.client import Client
from coordinator.operations.command import Command
from coordinator.operations.looking import Status
from coordinator.operations.training import LimitFalseAlarms
from edge_sdk import Device, verify
from protocol.errors import InvalidInput, RescindError, Unavailable
from tests.e2e.processes import until
from tests.sensors import connections, write_log

pytestmark = pytest.mark.xdist_group("remote")

ON_THE_SERVER = {"demo", "init", "serve", "token", "verify", "check-gpu", "backup", "restore"}


@pytest.fixture
def run(trained, monkeypatch):
    """In this process, to be quick. It gives what was printed, or the error."""
    monkeypatch.chdir(trained.folder)

    def invoke(line, role="operator"):
        where = ["--url", trained.url] if role else ["--dir", str(trained.folder / "fleet")]
        environment = {"RESCIND_TOKEN": trained.tokens.get(role, "")}
        done = CliRunner().invoke(rescind, line.split() + where, env=environment)
        if isinstance(error := done.exception, RescindError):
            return f"{type(error).__name__}: {error}"
        assert done.exit_code == 0, (done.output, error)
        return re.sub(r"\d:\d\d:\d\d", "", done.output)  # a progress bar's time

    return invoke


def test_every_command_but_the_servers_own_takes_a_url():
    def lacks_it(command):
        inner = getattr(command, "commands", {}).values()
        return (
            any(map(lacks_it, inner))
            if inner
            else all("--url" not in p.opts for p in command.params)
        )

    commands = get_command(rescind).commands
    assert {name for name in commands if lacks_it(commands[name])} == ON_THE_SERVER


# The other methods take paths or callbacks where their commands take or give contents.
ALIKE = {n for n, kind in Command.by_name.items() if hasattr(Coordinator, n) and kind.spec.route}
ALIKE -= {"enroll", "add_rows", "report", "export", "devices", "requests", "models", "classes"}


@pytest.mark.parametrize("name", sorted(ALIKE - {"alerts"}))
def test_a_body_has_its_methods_arguments_and_defaults(name):
    parameters = inspect.signature(getattr(Coordinator, name)).parameters
    taken = {
        n: p.default for n, p in parameters.items() if n not in ("self", "wait", "on_progress")
    }
    sent = {
        f.name: inspect.Parameter.empty
        if f.required
        else ()
        if f.default_factory is list
        else f.default
        for f in fields(Command.by_name[name])
    }
    assert sent == taken


@pytest.mark.parametrize(
    "line",
    [
        "status", "status --json", "devices --json", "models", "classes list", "requests", "acl",
        "changes", "blame scans.log --should-be Benign", "blame bad.log", "blame missing.log",
        "forget --device shop --trial --flows scans.log", "forget --device shop --dry-run",
        "forget --class Flood --dry-run", "forget --device nobody --yes", "retry 99", "export 99",
        "data remove scans.log --dry-run", "data add bad.log", "promote", "resume shop",
        "train --rounds 99999", "enroll shop", "switch --model forest",
        "forget --address 10.0.0.66 --from 2023-11-01 --dry-run", "forget --address 10.0.0 --yes",
        "alerts", "schedule", "schedule --every 1s", "move-broker --finish", "move-broker --cancel",
        "move-broker mqtts://localhost --broker-ca bad.log", "false-alarms 0.001 --from-sites",
        "move-broker mqtt://localhost --broker-ca system",
    ],
)  # fmt: skip
def test_it_prints_what_it_does_on_the_folder(trained, run, line):
    write_log(trained.folder / "scans.log", connections(5, "Scan", first=9000))
    (trained.folder / "bad.log").write_text("a,b\n1,2\n")
    until(lambda: (s := trained.local.status()).online == 2 and not s.unconfirmed, "the devices")
    assert run(line) == run(line, role=None)


def test_from_a_ticket_to_a_bundle(trained, run):
    folder = trained.folder
    assert "rescind-edge join kiosk.ticket" in run("enroll kiosk")
    assert (folder / "kiosk.ticket").stat().st_mode & 0o777 == 0o600
    Device.join(folder / "kiosk.ticket", folder / "kiosk")
    with open(write_log(folder / "own.log", connections(30, "Benign", first=7000)), "a") as log:
        log.write("torn\n")

    added = run("data add own.log --class Benign --skip-bad-rows")
    assert "skipped own.log, line 34" in added
    assert "own.log: 30 rows added" in added
    assert "Run 2 is held" in run("train --hold")
    assert "discarded" in run("discard")
    assert "Result: forgetting shown" in run("forget --device kiosk --yes")
    run("export 1 --out bundle", "viewer")
    run("report", "viewer")
    run("revoke kiosk", role=None)

    assert (
        verify(folder / "bundle", folder / "fleet/coordinator.pub").removal.request.role
        == "operator"
    )
    assert "Device kiosk" in (folder / "report.html").read_text()
    lines = run("changes --last 2", "viewer").splitlines()
    assert re.search(r"\(owner, shell\) +revoke +kiosk", lines[2])
    assert re.search(r"operator \(operator, API\) +forget +kiosk; request 1", lines[3])


def test_refusals_reach_the_shell_as_one_line(trained):
    assert "viewer is a viewer" in trained.shell.refusal(trained.line("train", "viewer"))
    assert "wrong or revoked" in trained.shell.refusal(trained.line("status", "rescind_x"))
    assert "RESCIND_TOKEN" in trained.shell.refusal(trained.line("status", ""))


def test_the_client_sends_nothing_that_is_unsafe_or_would_be_misread(trained):
    with pytest.raises(InvalidInput, match="without TLS"):
        Client("http://fleet.invalid", "token")
    with pytest.raises(InvalidInput, match="https://HOST:PORT"):
        Client("127.0.0.1:8470", "token")
    with pytest.raises(InvalidInput, match="finite"):
        Client(trained.url, trained.tokens["operator"]).run(LimitFalseAlarms(float("nan")))
    with pytest.raises(Unavailable, match="cannot reach"):
        Client(trained.url.replace("http:", "https:"), "token").run(Status())
