"""Commands that copy a fleet's state to a file, and back."""

import sys
from pathlib import Path
from typing import Annotated

from coordinator import terminal
from coordinator.api import Coordinator
from coordinator.cli.options import Compute, FleetFolder
from coordinator.service.backups import receipt_files
from coordinator.wording import abridged
from edge_sdk.common.cli.options import HERE, AsJson, Yes, path_argument, path_option
from edge_sdk.common.cli.shell import confirm, say, say_json
from protocol.errors import InvalidInput

_WITHOUT_RECEIPTS = (
    "Without --receipts, every device, class and row that was removed since this backup comes "
    "back into the model"
)


def backup(
    file: Annotated[Path, path_argument("FILE", "A new file.")],
    folder: FleetFolder = HERE,
    as_json: AsJson = False,
) -> None:
    """Copy all state to a new file, also while the fleet is served."""
    Coordinator(folder).backup(file)
    if as_json:
        return say_json({"backup": str(file)})
    say(f"Wrote {file}. It holds the fleet's keys, and data that is deleted later.")


def restore(
    file: Annotated[Path, path_argument("FILE", "From `rescind backup`.")],
    receipts: Annotated[
        list[Path] | None, path_option(help="Those issued since, as a folder or a file.")
    ] = None,
    yes: Yes = False,
    folder: FleetFolder = HERE,
    compute: Compute = "auto",
    as_json: AsJson = False,
) -> None:
    """Create the folder --dir from a backup, and repeat the removals that were made since."""
    receipts = receipts or []
    if not receipt_files(receipts):
        if not (yes or sys.stdin.isatty()):
            raise InvalidInput(f"{_WITHOUT_RECEIPTS}; give them, or accept that with --yes")
        say(f"{_WITHOUT_RECEIPTS}.", aside=True)
        if not yes:
            confirm("Go on?")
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
    say("Repeat every `enroll` and `data add` since then, and `serve` and `train`.")
