"""Commands that create a fleet and its members."""

import shlex
from pathlib import Path
from typing import Any

import click

from coordinator.api import Coordinator
from coordinator.cli import options
from coordinator.demo import script
from coordinator.fleet.embedded_broker import EMBEDDED
from coordinator.fleet.pki import broker_files
from edge_sdk.common.cli.shell import PATH, alerts_option, json_option, say, say_json


@click.command()
@click.option("--data", type=PATH, help="Labelled flows.  [default: UNSW-NB15, or synthetic]")
@click.option("--devices", type=click.IntRange(3, 50), default=10, show_default=True)
@click.option("--dir", "folder", type=PATH, help="A new folder.  [default: rescind-demo]")
@options.model_option
@click.option("--broker", default=EMBEDDED, show_default=True, help="Or mqtt://127.0.0.1:PORT.")
@options.compute_option
@json_option
def demo(
    data: Path | None,
    devices: int,
    folder: Path | None,
    model: str,
    broker: str,
    compute: str,
    as_json: bool,
) -> None:
    """Train a fleet on this machine, remove two devices and a class, and prove it."""
    outcome = script.run(data, folder, devices=devices, model=model, broker=broker, compute=compute)
    (say_json if as_json else script.describe)(outcome)


@click.command()
@click.argument("folder", type=PATH)
@click.option(
    "--data",
    type=PATH,
    required=True,
    multiple=True,
    help="The coordinator's own labelled flows: a file or a folder.",
)
@click.option("--label", help="The column that holds the class.")
@click.option("--benign", callback=options.comma_separated, help="Harmless classes, as A,B.")
@click.option("--rare", callback=options.comma_separated, help="Classes to protect, as A,B.")
@click.option(
    "--columns", callback=options.comma_separated, help="Of files without a header, as A,B."
)
@click.option("--drop", callback=options.comma_separated, help="Columns to leave out, as A,B.")
@alerts_option
@click.option(
    "--rename",
    multiple=True,
    callback=options.renamings,
    metavar="OLD=NEW",
    help="Read one label as another, on the devices too.",
)
@click.option("--topic-prefix", default="rescind", show_default=True)
@options.model_option
@click.option(
    "--broker",
    help="The address at which devices reach it, or `embedded` for a trial on one machine.  "
    "[default: mqtts://THIS-HOST:8883]",
)
@click.option("--broker-ca", help="For someone else's broker: its CA as a PEM file, or `system`.")
@click.option("--broker-user", default="", help="The coordinator's login there.")
@options.password_option
@click.option("--allow-plain-tcp", is_flag=True, help="Accept a remote broker without TLS.")
@options.compute_option
@json_option
def init(folder: Path, data: tuple[Path, ...], as_json: bool, **choices: Any) -> None:
    """Create a fleet, and fit its first model."""
    status = Coordinator.create(folder, data, **choices).status()
    if as_json:
        return say_json(status)
    say(f"Data: {status.data}")
    say(f"Features: {', '.join(status.features)}")
    for column, reason in status.dropped_columns.items():
        say(f"Dropped {column!r}: {reason}")
    for column in status.telling_columns:
        say(
            f"WARNING: {column!r} alone tells attacks from benign flows. If it gives the label "
            "away, start again and name it in --drop."
        )
    say(f"Classes: {', '.join(status.classes)} (benign: {', '.join(status.benign_classes)})")
    if status.rare_classes:
        say(f"Rare: {', '.join(status.rare_classes)}")
    say(f"Model {status.model.version}: validation macro-F1 {status.model.macro_f1:.1f}")
    say(f"Devices will connect to {status.broker}")
    if (configuration := folder / broker_files.FOLDER / broker_files.CONFIGURATION).exists():
        say(f"Start the broker: mosquitto -c {shlex.quote(str(configuration))}")
    say(f"Next: rescind enroll NAME --dir {folder}, and rescind serve --dir {folder}")


@click.command()
@click.argument("names", nargs=-1, required=True)
@click.option("--replace", is_flag=True, help="For a device that has lost its keys.")
@click.option("--broker-user", default="", help="The device's login.  [default: its name]")
@options.password_option
@options.folder_option
@json_option
def enroll(names: tuple[str, ...], folder: Path, as_json: bool, **choices: Any) -> None:
    """Write NAME.ticket, with which that device can join once, within a week."""
    tickets = [str(path) for path in Coordinator(folder).enroll(*names, **choices)]
    if as_json:
        return say_json({"tickets": tickets})
    for ticket in tickets:
        say(f"Wrote {ticket}. Keep it secret; on the device run: rescind-edge join {ticket}")


@click.command()
@click.argument("names", nargs=-1, required=True)
@options.folder_option
@json_option
def revoke(names: tuple[str, ...], folder: Path, as_json: bool) -> None:
    """Shut devices out, at once. `enroll --replace` lets one back in with new keys."""
    Coordinator(folder).revoke(*names)
    if as_json:
        return say_json({"revoked": names})
    say(f"Revoked {', '.join(names)}. What the model learned there stays until `rescind forget`.")


@click.command()
@options.folder_option
def acl(folder: Path) -> None:
    """Print who may read and write which topics, for the broker's administrator."""
    click.echo(Coordinator(folder).acl(), nl=False)
