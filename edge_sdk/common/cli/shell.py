"""What commands print: lines that cannot steer a terminal, JSON, and reports that both share."""

import sys
from collections.abc import Callable, Iterable
from contextlib import redirect_stdout
from pathlib import Path

import msgspec
import typer

from edge_sdk.common.diagnosis import Diagnosis
from edge_sdk.common.readers.admission import Added, Relabelling
from edge_sdk.common.storage.files import legible
from protocol.errors import RescindError, Unavailable

_BAD_ROWS_SHOWN = 10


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


def add_files(
    files: Iterable[Path], add: Callable[[Path, bool], Added], relabel: bool, as_json: bool
) -> None:
    """`add` is told whether it may relabel."""
    report = {}
    for file in files:
        try:
            added = add(file, relabel)
        except Relabelling as refusal:
            if not (sys.stdin and sys.stdin.isatty() and file.is_file()):
                raise
            confirm(
                f"{refusal.flows:,} flows of {file} are held under another class. Relabel them?"
            )
            added = add(file, True)
        report[str(file)] = added
        left_out = {
            "relabelled": added.relabelled,
            "of a forgotten class": added.forgotten,
            "left out as withdrawn": added.withdrawn,
            "left out as erased or too old": added.erased,
            "bad ones skipped": added.skipped,
        }
        others = "".join(f", {count:,} {why}" for why, count in left_out.items() if count)
        say(
            f"{file}: {added.rows:,} rows added, {added.known:,} held already{others}",
            aside=as_json,
        )
        if added.classes:
            say(f"By class: {by_class(added.classes)}", aside=as_json)
        if added.warning:
            say(f"WARNING: {added.warning}", aside=True)
        if added.time_zone:
            say(f"Its times name no zone, and were read in {added.time_zone}.", aside=True)
        for count, what in ((added.no_address, "an address"), (added.no_time, "a valid time")):
            if count:
                say(f"{count:,} of its flows lack {what}: no erasure can go by that.", aside=True)
        if added.called_attacks:
            say(
                f"WARNING: the fleet calls {added.called_attacks:,} of these flows attacks. If a "
                "host is infected, it now looks ordinary here. See them with `rescind-edge detect "
                "--all`, by their fleet_class, and put any right with `rescind-edge label`.",
                aside=True,
            )
    if as_json:
        say_json(report)


def by_class(rows: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in rows.items())


def printable(text: object) -> str:
    """Labels and names come from files and peers; none may steer the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))


def say(line: object, *, aside: bool = False) -> None:
    typer.echo(printable(line), err=aside)


def confirm(question: str) -> None:
    """Ask on standard error, and abort unless the answer is yes."""
    with redirect_stdout(sys.stderr):  # where typer puts the prompt's last character
        typer.confirm(printable(question), abort=True, err=True)


def say_json(report: object) -> None:
    typer.echo(msgspec.json.format(to_json(report)))


def tell(as_json: bool, report: object, *lines: str) -> None:
    """A command's answer, for a program or for a person."""
    if as_json:
        return say_json(report)
    for line in lines:
        say(line)


def to_json(report: object) -> bytes:
    """JSON is UTF-8, and the name of a file need not be."""

    def mended(item: object) -> object:
        if isinstance(item, dict):
            return {mended(key): mended(value) for key, value in item.items()}
        if isinstance(item, list | tuple):
            return list(map(mended, item))
        return legible(item) if isinstance(item, str) else item

    return msgspec.json.encode(mended(msgspec.to_builtins(report)))


def report_diagnoses(diagnoses: list[Diagnosis], as_json: bool) -> None:
    if as_json:
        say_json(diagnoses)
    else:
        for each in diagnoses:
            say(f"{each.verdict:<8}{each.link}: {each.detail}")
    if broken := [each.link for each in diagnoses if each.verdict == "broken"]:
        raise Unavailable(f"broken: {', '.join(broken)}")
