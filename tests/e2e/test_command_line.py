"""What the three programs have in common: help, completion, and how they end."""

import os
import pty
import signal
import subprocess
import sys

import pytest
from typer.main import get_command
from typer.testing import CliRunner

from benchmarks.cli import rescind_bench
from coordinator.cli.commands import rescind
from coordinator.unlearning.registry import withdrawal_choices
from edge_sdk.cli import rescind_edge
from edge_sdk.common.cli.program import run, single
from protocol.release import RELEASE

PROGRAMS = {"rescind": rescind, "rescind-edge": rescind_edge, "rescind-bench": rescind_bench}


def invoke(line, **environment):
    name, *arguments = line.split()
    return CliRunner().invoke(PROGRAMS[name], arguments, prog_name=name, env=environment)


def walk(line, command):
    yield line, command
    for name, inner in getattr(command, "commands", {}).items():
        yield from walk(f"{line} {name}", inner)


def commands_of(name):
    return walk(name, get_command(PROGRAMS[name]))


def unwrapped(text):
    return "".join(text.split())


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_narrow_help_page_holds_every_sentence_whole(name):
    for line, command in commands_of(name):
        arguments = [*line.split()[1:], "--help"]
        page = CliRunner().invoke(PROGRAMS[name], arguments, prog_name=name, terminal_width=50)
        described = [command, *getattr(command, "commands", {}).values(), *command.params]

        for each in (each for each in described if not each.hidden):
            assert each.help, f"{line}: {each.name} has no help"
            assert unwrapped(each.help) in unwrapped(page.stdout), line
        assert page.stdout.isascii()
        assert max(map(len, page.stdout.splitlines()[1:])) < 60


def test_commands_are_listed_by_task():
    page = invoke("rescind-edge --help", FORCE_COLOR="1").stdout

    assert "\n\nBe forgotten:\n  withdraw " in page
    assert "Commands:" not in page + invoke("rescind --help").stdout
    assert "\x1b" not in page


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("rescind for", ["forget"]),
        ("rescind data re", ["remove"]),
        ("rescind serve --withdrawal-method ", withdrawal_choices()),
        ("rescind-edge withdraw --dr", ["--dry-run"]),
        ("rescind-bench pa", ["paper"]),
    ],
)
def test_the_shell_completes(typed, offered):
    words = typed.split(" ")
    request = {f"_{words[0].upper().replace('-', '_')}_COMPLETE": "complete_bash"}

    answer = invoke(words[0], COMP_WORDS=typed, COMP_CWORD=str(len(words) - 1), **request)

    assert answer.stdout.split() == offered


@pytest.mark.parametrize("name", ["rescind", "rescind-edge"])
def test_the_version(name):
    assert invoke(f"{name} --version").stdout == f"{name}, version {RELEASE}\n"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("rescind", "Usage: rescind"),
        ("rescind data", "Usage: rescind data"),
        ("rescind [bold]x[/bold]", "No such command '[bold]x[/bold]'"),
        ("rescind forget d0", "give either --device"),
        ("rescind init new --data x --rename a", "'--rename': write it as OLD=NEW"),
        ("rescind serve --arfu-profile x", "'x' is not one of 'calibrated', 'paper'"),
        ("rescind false-alarms 0,5", "a decimal point"),
        ("rescind-edge label 1", "Missing option '--class'"),
        ("rescind-bench wire --seeds 1,x", "'--seeds': write whole numbers"),
        ("rescind-bench wire --dir x", "--dir goes with `device` only"),
    ],
)
def test_wrong_usage_is_status_2_and_plain_text(line, cause):
    result = invoke(line, COLUMNS="40")

    assert (result.exit_code, result.stdout) == (2, "")
    assert cause in result.stderr


@pytest.mark.parametrize("name", PROGRAMS)
def test_no_path_is_checked_before_it_is_opened(name):
    types = [p.type for _, command in commands_of(name) for p in command.params]
    paths = [each for each in types if each.name == "path"]

    assert paths
    assert not any(each.readable or each.writable or each.exists for each in paths)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_aborts_with_status_1(number, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["wait"])
    handlers = {each: signal.getsignal(each) for each in (signal.SIGINT, signal.SIGTERM)}
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    try:
        with pytest.raises(SystemExit) as ended:
            run(single("wait", lambda: signal.raise_signal(number)))
    finally:
        for each, handler in handlers.items():
            signal.signal(each, handler)

    assert (ended.value.code, *capsys.readouterr()) == (1, "", "\nAborted!\n")


def test_a_no_at_the_terminal_aborts_and_leaves_standard_output_empty(simulate):
    folder = simulate().folder / "devices/d0"
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"n\n")
    command = [sys.executable, "-m", "edge_sdk", "withdraw", "--json", "--dir", folder]

    done = subprocess.run(command, stdin=terminal, capture_output=True, text=True, timeout=60)
    os.close(keyboard)
    os.close(terminal)

    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.endswith("This cannot be undone [y/N]: Aborted!\n")


def test_a_traceback_is_pythons_own(shell):
    error = shell.run("rescind-edge --verbose status --dir nowhere", status=1).stderr

    assert error.startswith("Traceback (most recent call last):\n")
