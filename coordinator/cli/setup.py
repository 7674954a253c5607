"""Commands that create a fleet and its members."""

from pathlib import Path

import click

from coordinator.api import Coordinator
from coordinator.cli import options
from coordinator.demo import script
from edge_sdk.cli.shell import PATH, json_option, say, say_json


@click.command()
@click.option("--data", type=PATH, help="Labelled flows.  [default: UNSW-NB15, or synthetic]")
@click.option("--devices", type=click.IntRange(3, 50), default=10, show_default=True)
@click.option("--dir", "folder", type=PATH, help="A new folder.  [default: rescind-demo]")
@options.model_option
@options.broker_option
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
@click.option("--data", type=PATH, required=True, help="The coordinator's own labelled flows.")
@click.option("--label", help="The column that holds the class.")
@click.option("--benign", callback=options.comma_separated, help="Harmless classes, as A,B.")
@click.option("--rare", callback=options.comma_separated, help="Classes to protect, as A,B.")
@click.option("--topic-prefix", default="rescind", show_default=True)
@options.model_option
@options.broker_option
@options.compute_option
@json_option
def init(
    folder: Path,
    data: Path,
    label: str | None,
    benign: list[str],
    rare: list[str],
    topic_prefix: str,
    model: str,
    broker: str,
    compute: str,
    as_json: bool,
) -> None:
    """Create a fleet, and fit its first model. This takes about half a minute."""
    status = Coordinator.create(
        folder,
        data,
        label=label,
        benign=benign,
        rare=rare,
        model=model,
        broker=broker,
        topic_prefix=topic_prefix,
        compute=compute,
    ).status()
    if as_json:
        return say_json(status)
    say(f"Features: {', '.join(status.features)}")
    for column, reason in status.dropped_columns.items():
        say(f"Dropped {column!r}: {reason}")
    say(f"Classes: {', '.join(status.classes)} (benign: {', '.join(status.benign_classes)})")
    say(f"Model {status.model.version}: validation macro-F1 {status.model.macro_f1:.1f}")
    say(f"Next: rescind enroll NAME --dir {folder}, and rescind serve --dir {folder}")


@click.command()
@click.argument("names", nargs=-1, required=True)
@click.option("--replace", is_flag=True, help="For a device that has lost its keys.")
@options.folder_option
@json_option
def enroll(names: tuple[str, ...], replace: bool, folder: Path, as_json: bool) -> None:
    """Write NAME.ticket, with which that device can join once, within a week."""
    tickets = [str(path) for path in Coordinator(folder).enroll(*names, replace=replace)]
    if as_json:
        return say_json({"tickets": tickets})
    for ticket in tickets:
        say(f"Wrote {ticket}. Keep it secret; on the device run: rescind-edge join {ticket}")
