"""Commands that change what a fleet was founded with: its broker and its key."""

import csv
import shlex
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from coordinator.cli.options import (
    AllowPlainTcp,
    BrokerCa,
    BrokerUser,
    FleetFolder,
    PasswordFile,
    Url,
    password_in,
)
from coordinator.cli.reach import reach
from coordinator.fleet.pki import broker_files
from coordinator.reports import MoveReport
from coordinator.wording import abridged
from edge_sdk.common.cli.options import HERE, AsJson, path_option
from edge_sdk.common.cli.shell import say, say_json
from edge_sdk.common.storage.files import read_bounded
from protocol.errors import InvalidInput
from protocol.transport.broker import nodes_of

_LOGIN_COLUMNS = ["device", "user", "password"]


def move_broker(
    context: typer.Context,
    broker: Annotated[
        str | None, Argument(metavar="[ADDRESS]", help="The new broker, as for `init`.")
    ] = None,
    finish: Annotated[
        bool, Option("--finish", help="Give up on the devices that have not moved.")
    ] = False,
    cancel: Annotated[bool, Option("--cancel", help="Go back to the old broker.")] = False,
    folder: FleetFolder = HERE,
    url: Url = None,
    as_json: AsJson = False,
    broker_ca: BrokerCa = None,
    broker_user: BrokerUser = "",
    broker_password_file: PasswordFile = None,
    logins: Annotated[
        Path | None,
        path_option(
            help="The devices' logins, as CSV: device,user,password.", rich_help_panel="Broker"
        ),
    ] = None,
    allow_plain_tcp: AllowPlainTcp = False,
) -> None:
    """Move the fleet to another broker. The old one is served until the last device has moved."""
    if [broker is not None, finish, cancel].count(True) != 1:
        context.fail("give the new broker's address, or --finish, or --cancel")
    coordinator = reach(folder, url)
    if broker is None:
        move = coordinator.finish_move() if finish else coordinator.cancel_move()
    else:
        move = coordinator.move_broker(
            broker,
            broker_ca=broker_ca,
            broker_user=broker_user,
            broker_password=password_in(broker_password_file),
            logins=_logins_in(logins) if logins else None,
            allow_plain_tcp=allow_plain_tcp,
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
    return describe_move(move)


def describe_move(move: MoveReport) -> None:
    waiting = [name + f" ({why})" * bool(why) for name, why in move.waiting.items()]
    say(
        f"Still at {move.old}, which must keep running: {abridged(waiting) or 'nobody'}. "
        "`rescind move-broker --finish` gives up on them, and `--cancel` goes back."
    )


def rotate_key(folder: FleetFolder = HERE, url: Url = None, as_json: AsJson = False) -> None:
    """Hand over to a new signing key. The first coordinator.pub still verifies every receipt."""
    key = reach(folder, url).rotate_key()
    if as_json:
        return say_json(key)
    say(f"The key {key.key[:16]} signs from now on. Devices follow when they next hear of it.")
    say("Take a new backup: devices that have followed will not listen to an earlier one.")


def _logins_in(path: Path) -> dict[str, tuple[str, str]]:
    lines = read_bounded(path, 2**24).decode("utf-8-sig", "replace").splitlines()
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
