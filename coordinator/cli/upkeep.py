"""Commands that keep a fleet running: checks, backups, a new broker and a new key."""

import csv
import shlex
import sys
from math import prod
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from coordinator import terminal
from coordinator.api import Coordinator
from coordinator.cli import options
from coordinator.extras import require_extra
from coordinator.fleet.pki import broker_files
from coordinator.models import family_of
from coordinator.operations import upkeep as ops
from coordinator.service.backups import receipt_files
from coordinator.terminal import print_table
from coordinator.wording import abridged
from edge_sdk.common.cli.options import HERE, AsJson, Yes, path_argument, path_option
from edge_sdk.common.cli.program import Commands
from edge_sdk.common.cli.shell import confirm, report_diagnoses, say, say_json, tell
from edge_sdk.common.storage.files import read_text
from protocol.errors import InvalidInput, Unmet
from protocol.transport.broker import nodes_of

_WITHOUT_RECEIPTS = (
    "Without --receipts, every device, class and row that was removed since this backup comes "
    "back into the model"
)
_LOGIN_COLUMNS = ["device", "user", "password"]


def backup(
    file: Annotated[Path, path_argument("FILE", "A new file.")],
    folder: options.FleetFolder = HERE,
    as_json: AsJson = False,
) -> None:
    """Copy all state to a new file, also while the fleet is served."""
    options.connect(folder).run(ops.Backup(file))
    tell(
        as_json,
        {"backup": str(file)},
        f"Wrote {file}. It holds the fleet's keys, and data that is deleted later.",
    )


def restore(
    file: Annotated[Path, path_argument("FILE", "From `rescind backup`.")],
    receipts: Annotated[
        list[Path] | None, path_option(help="Those issued since, as a folder or a file.")
    ] = None,
    yes: Yes = False,
    folder: options.FleetFolder = HERE,
    compute: options.Compute = "auto",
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


def move_broker(
    context: typer.Context,
    broker: Annotated[
        str | None, Argument(metavar="[ADDRESS]", help="The new broker, as for `init`.")
    ] = None,
    finish: Annotated[
        bool, Option("--finish", help="Give up on the devices that have not moved.")
    ] = False,
    cancel: Annotated[bool, Option("--cancel", help="Go back to the old broker.")] = False,
    folder: options.FleetFolder = HERE,
    url: options.Url = None,
    as_json: AsJson = False,
    broker_ca: options.BrokerCa = None,
    broker_user: options.BrokerUser = "",
    broker_password_file: options.PasswordFile = None,
    logins: Annotated[
        Path | None,
        path_option(
            help="The devices' logins, as CSV: device,user,password.", rich_help_panel="Broker"
        ),
    ] = None,
    allow_plain_tcp: options.AllowPlainTcp = False,
) -> None:
    """Move the fleet to another broker. The old one is served until the last device has moved."""
    if [broker is not None, finish, cancel].count(True) != 1:
        context.fail("give the new broker's address, or --finish, or --cancel")
    fleet = options.connect(folder, url)
    if broker is None:
        move = fleet.run(ops.FinishMove() if finish else ops.CancelMove())
    else:
        login = broker_user, options.password_in(broker_password_file)
        known = _logins_in(logins) if logins else None
        move = fleet.run(
            ops.MoveBroker(broker, ops.authority_at(broker_ca), *login, known, allow_plain_tcp)
        )
    if as_json:
        return say_json(move)
    say(f"The fleet's broker is now {move.broker}")
    if move.old is None:
        if move.waiting:
            say(
                f"Left behind: {abridged(list(move.waiting))}. `enroll --replace` lets one back in."
            )
        return None
    if broker and not (broker_ca or broker_user) and nodes_of(move.broker)[0].scheme == "mqtts":
        configuration = shlex.quote(str(folder / broker_files.FOLDER / broker_files.CONFIGURATION))
        say(f"Start or restart the fleet's own broker: mosquitto -c {configuration}")
    waiting = [f"{name} ({why})" if why else name for name, why in move.waiting.items()]
    say(
        f"Still at {move.old}, which must keep running: {abridged(waiting) or 'nobody'}. "
        "`rescind move-broker --finish` gives up on them, and `--cancel` goes back."
    )


def rotate_key(
    folder: options.FleetFolder = HERE, url: options.Url = None, as_json: AsJson = False
) -> None:
    """Hand over to a new signing key. The first coordinator.pub still verifies every receipt."""
    key = options.connect(folder, url).run(ops.RotateKey())
    if as_json:
        return say_json(key)
    say(f"The key {key.key[:16]} signs from now on. Devices follow when they next hear of it.")
    say("Take a new backup: devices that have followed will not listen to an earlier one.")


def _logins_in(path: Path) -> dict[str, tuple[str, str]]:
    lines = read_text(path, 2**24).splitlines()
    logins = dict[str, tuple[str, str]]()
    for number, row in enumerate(csv.reader(lines), 1):
        if not any(map(str.strip, row)) or [c.strip().lower() for c in row] == _LOGIN_COLUMNS:
            continue
        if len(row) != len(_LOGIN_COLUMNS) or "\ufffd" in row[2] or row[0].strip() in logins:
            raise InvalidInput(
                f"{path}, line {number}: write each device once, in UTF-8, as device,user,password"
            )
        logins[row[0].strip()] = row[1].strip(), row[2]
    return logins


def doctor(
    folder: options.FleetFolder = HERE, url: options.Url = None, as_json: AsJson = False
) -> None:
    """Try each link from here to the devices, and name the one that is broken."""
    report_diagnoses(options.connect(folder, url).run(ops.Doctor()), as_json)


def check_gpu(
    model: options.Model = "edge",
    shape: Annotated[
        str, Option(metavar="3,32,32", help="Of one row, for a model of your own.")
    ] = "",
    as_json: AsJson = False,
) -> None:
    """Check CUDA against the CPU on each kind of work that can use it, and time both."""
    sizes = [size.strip() for size in shape.split(",")] if shape else []
    if not all(size.isdecimal() and int(size) for size in sizes) or prod(map(int, sizes)) > 2**20:
        raise InvalidInput(
            "give --shape as whole numbers, as 3,32,32, for a million values at most"
        )
    if family_of(model).books == "statistics":
        return say_json([]) if as_json else say(f"{model} does all its work on the CPU.")
    require_extra("coordinator")
    from coordinator.models.neural.network import compute_device
    from coordinator.service.gpu_check import compare

    stages = compare(model, compute_device("cuda"), tuple(map(int, sizes)))
    if as_json:
        say_json(stages)
    else:
        print_table(
            ("Stage", "CPU, s", "CUDA, s", "Relative error"),
            (
                (s.stage, f"{s.cpu_seconds:.3f}", f"{s.device_seconds:.3f}", f"{s.error:.1e}")
                for s in stages
            ),
        )
    if wrong := [stage.stage for stage in stages if not stage.agrees]:
        raise Unmet(f"CUDA and the CPU disagree on {', '.join(wrong)}; use --compute cpu")
    return None


COMMANDS: Commands = {
    "doctor": doctor,
    "check-gpu": check_gpu,
    "backup": backup,
    "restore": restore,
    "move-broker": move_broker,
    "rotate-key": rotate_key,
}
