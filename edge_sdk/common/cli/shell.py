"""Manners that every Rescind command shares: options, output, errors and signals."""

import logging
import signal
import sqlite3
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

import click
import msgspec

from edge_sdk.common.findings import Finding
from edge_sdk.common.readers.admission import Added
from edge_sdk.common.storage.files import legible
from protocol.errors import RescindError, Unavailable

F = TypeVar("F", bound=Callable[..., Any])

DEVICE_VARIABLE = "RESCIND_EDGE_DIR"
_BAD_ROWS_SHOWN = 10

# click would ask access(2), which overlooks the capability that deploy/rescind-edge reads with.
PATH = click.Path(path_type=Path, readable=False)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
verbose_option = click.option(
    "--verbose",
    is_flag=True,
    expose_value=False,
    callback=lambda _, __, on: logging.getLogger("rescind").setLevel(logging.DEBUG) if on else None,
    help="Log more, and show tracebacks.",
)


def folder_option(variable: str, what: str) -> Callable[[F], F]:
    return click.option(
        "--dir", "folder", type=PATH, envvar=variable, default=".", show_envvar=True,
        help=f"The {what}'s folder.  [default: .]",
    )  # fmt: skip


alerts_option = click.option(
    "--alerts", type=PATH, multiple=True, help="Label flows by the alerts in this EVE log."
)
skip_option = click.option("--skip-bad-rows", is_flag=True, help="Take a file's other rows.")
again_option = click.option(
    "--again", is_flag=True, help="Also take flows that were withdrawn and have their receipt."
)


def labelling_options(command: F) -> F:
    about = "The class of every flow, or with --alerts of those that raised one."
    return click.option("--class", "label", help=about)(alerts_option(skip_option(command)))


class BadRows:
    """Counts them, and shows the first few and then ever fewer."""

    def __init__(self) -> None:
        self.count = 0

    def __call__(self, problem: RescindError) -> None:
        self.count += 1
        if self.count <= _BAD_ROWS_SHOWN:
            say(f"skipped {problem}", aside=True)
        elif str(self.count).rstrip("0") == "1":
            say(f"skipped {self.count:,} rows so far, the last being {problem}", aside=True)


def add_files(files: Iterable[Path], add: Callable[..., Added], skip: bool, as_json: bool) -> None:
    report = {}
    for file in files:
        added = report[str(file)] = add(file, on_bad_row=BadRows() if skip else None)
        say(
            f"{file}: {added.rows:,} rows added, {added.known:,} held already"
            + f", {added.forgotten:,} of a forgotten class" * bool(added.forgotten)
            + f", {added.withdrawn:,} left out as withdrawn" * bool(added.withdrawn)
            + f", {added.skipped:,} bad ones skipped" * bool(added.skipped),
            aside=as_json,
        )
    if as_json:
        say_json(report)


def printable(text: object) -> str:
    """Labels and names come from files and peers; none may steer the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))


def say(line: object, *, aside: bool = False) -> None:
    click.echo(printable(line), err=aside)


def say_json(report: object) -> None:
    click.echo(msgspec.json.format(to_json(report)))


def to_json(report: object) -> bytes:
    """JSON is UTF-8, and the name of a file need not be."""

    def mended(item: object) -> object:
        if isinstance(item, dict):
            return {mended(key): mended(value) for key, value in item.items()}
        if isinstance(item, list | tuple):
            return list(map(mended, item))
        return legible(item) if isinstance(item, str) else item

    return msgspec.json.encode(mended(msgspec.to_builtins(report)))


def report_findings(findings: list[Finding], as_json: bool) -> None:
    if as_json:
        say_json(findings)
    else:
        for finding in findings:
            say(f"{finding.verdict:<8}{finding.link}: {finding.detail}")
    if broken := [finding.link for finding in findings if finding.verdict == "broken"]:
        raise Unavailable(f"broken: {', '.join(broken)}")


def run(command: click.Command) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # clean up as for Ctrl-C
    try:
        command()
    except (RescindError, OSError, sqlite3.DatabaseError) as error:
        if logging.getLogger("rescind").isEnabledFor(logging.DEBUG):
            raise
        say(f"error: {error}", aside=True)
        sys.exit(1)
