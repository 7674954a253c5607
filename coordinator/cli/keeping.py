"""Commands that copy state out of a fleet's folder, and back."""

import sys
from pathlib import Path

import click

from coordinator import terminal
from coordinator.api import Coordinator
from coordinator.cli import options
from coordinator.reports import abridged
from coordinator.service.backups import receipt_files
from edge_sdk.common.cli.shell import PATH, json_option, say, say_json
from protocol.errors import InvalidInput

_WITHOUT_RECEIPTS = (
    "Without --receipts, every device, class and row that was removed since this backup comes "
    "back into the model"
)


@click.command()
@click.option("--out", type=PATH, default="report.html", show_default=True)
@options.folder_option
@json_option
def report(out: Path, folder: Path, as_json: bool) -> None:
    """Write one HTML file about the fleet, its model and every removal."""
    Coordinator(folder).report(out)
    if as_json:
        return say_json({"report": str(out)})
    say(f"Wrote {out}. It needs no network, and names devices and classes.")


@click.command()
@click.argument("request", type=int)
@click.option("--out", type=PATH, help="A new folder.  [default: request-REQUEST]")
@options.folder_option
@json_option
def export(request: int, out: Path | None, folder: Path, as_json: bool) -> None:
    """Bundle a receipt with today's model, and the proof that it descends from the cleaned one."""
    out = out or Path(f"request-{request}")
    Coordinator(folder).export(request, out)
    if as_json:
        return say_json({"bundle": str(out)})
    say(f"Wrote {out}. An auditor runs: rescind-edge verify {out} --key coordinator.pub")


@click.command()
@click.argument("file", type=PATH)
@options.folder_option
@json_option
def backup(file: Path, folder: Path, as_json: bool) -> None:
    """Copy all state to a new file, also while the fleet is served."""
    Coordinator(folder).backup(file)
    if as_json:
        return say_json({"backup": str(file)})
    say(f"Wrote {file}. It holds the fleet's keys, and data that is deleted later.")


@click.command()
@click.argument("file", type=PATH)
@click.option(
    "--receipts", type=PATH, multiple=True, help="Those issued since, as a folder or a file."
)
@click.option("--yes", is_flag=True, help="Do not ask.")
@options.folder_option
@options.compute_option
@json_option
def restore(
    file: Path, receipts: tuple[Path, ...], yes: bool, folder: Path, compute: str, as_json: bool
) -> None:
    """Create the folder --dir from a backup, and repeat the removals that were made since."""
    if not receipt_files(receipts):
        if not (yes or sys.stdin.isatty()):
            raise InvalidInput(f"{_WITHOUT_RECEIPTS}; give them, or accept that with --yes")
        say(f"{_WITHOUT_RECEIPTS}.", aside=True)
        if not yes:
            click.confirm("Go on?", abort=True, err=True)
    with terminal.progress_bar("Restoring"):
        coordinator = Coordinator.restore(file, folder, receipts=receipts, compute=compute)
    status = coordinator.status()
    if as_json:
        return say_json(status)
    for request in (request for request in coordinator.requests() if request.repeats):
        say(f"Request {request.number} repeats request {request.repeats}: {request.receipt}")
    model = status.model
    quality = f"validation macro-F1 {model.macro_f1:.1f}" if model.recalls else "no validation rows"
    say(f"Model {model.version}: {quality}")
    say(
        f"Its classes are {abridged(status.classes)}. No receipt brings back one that was added "
        "since the backup: `rescind classes add NAME` does."
    )
    say("Repeat every `revoke`, `enroll` and `data add` since then, and `serve` and `train`.")
