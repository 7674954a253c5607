"""The commands of `rescind-edge`, each a thin layer over `Device`."""

from contextlib import suppress
from functools import partial
from pathlib import Path

import click

from edge_sdk.cli import detecting
from edge_sdk.cli.withdrawing import withdraw
from edge_sdk.common.cli import logs, shell
from edge_sdk.common.cli.shell import PATH, json_option, say, say_json
from edge_sdk.common.cli.verify import verify_command
from edge_sdk.device import Device

folder_option = shell.folder_option(shell.DEVICE_VARIABLE, "device")


@click.group(
    "rescind-edge",
    commands=[detecting.detect, detecting.label, withdraw, verify_command(shell.DEVICE_VARIABLE)],
)
@click.version_option(package_name="rescind")
@shell.verbose_option
def rescind_edge() -> None:
    """Take part in a Rescind fleet from this gateway."""


@rescind_edge.command()
@click.argument("ticket", type=PATH)
@folder_option
@json_option
def join(ticket: Path, folder: Path, as_json: bool) -> None:
    """Join a fleet. The ticket works once."""
    status = Device.join(ticket, folder).status()
    if as_json:
        return say_json(status)
    say(f"Joined fleet {status.fleet} as {status.name}. Next: rescind-edge add FILE --dir {folder}")


@rescind_edge.command()
@click.argument("files", nargs=-1, required=True, type=PATH)
@shell.labelling_options
@shell.again_option
@folder_option
@json_option
def add(
    files: tuple[Path, ...],
    label: str | None,
    alerts: tuple[Path, ...],
    skip_bad_rows: bool,
    again: bool,
    folder: Path,
    as_json: bool,
) -> None:
    """Store labelled flows on this device. Each file is stored whole or not at all."""
    take = partial(Device(folder).add, label=label, alerts=alerts, again=again)
    shell.add_files(files, take, skip_bad_rows, as_json)


@rescind_edge.command()
@folder_option
@logs.format_option
def run(folder: Path, log_format: str) -> None:
    """Train with the fleet and receive models, until stopped."""
    logs.start(log_format)
    with suppress(KeyboardInterrupt), Device(folder) as device:
        device.wait()


@rescind_edge.command()
@folder_option
@json_option
def status(folder: Path, as_json: bool) -> None:
    """Show what this device holds."""
    report = Device(folder).status()
    if as_json:
        return say_json(report)
    standing = "removed from" if report.removed else "in"
    say(f"{report.name}, {standing} fleet {report.fleet} at {report.broker}")
    say(f"Agent: {'running' if report.running else 'not running'}")
    say(f"Model: {report.model or 'none'}")
    say(f"Rows: {_by_class(report.rows) or 'none'}")
    if report.set_aside:
        say(f"Set aside until the model has their class again: {_by_class(report.set_aside)}")
    say(f"Today: {report.bytes_today:,} bytes")
    for pending in report.withdrawals:
        asked = f"{pending.withdrawal.rows:,} rows ({pending.withdrawal.scope})"
        say(f"Withdrawal of {asked}: {pending.state} {pending.note}".strip())
    for receipt in report.receipts:
        say(f"Receipt: {receipt}")


@rescind_edge.command()
@click.option("--threads", type=click.IntRange(1), help="For a training step, and for detection.")
@click.option("--rows", type=click.IntRange(1), help="The most distinct rows to store.")
@click.option("--bytes-per-day", type=click.IntRange(0), help="Train no more after these; 0: any.")
@folder_option
@json_option
def limits(folder: Path, as_json: bool, **changes: int | None) -> None:
    """Show or change what the agent may use."""
    found = Device(folder).limit(**changes)
    if as_json:
        return say_json(found)
    say(f"Threads: {found.threads}")
    say(f"Rows: {found.rows:,}")
    say(f"Bytes a day: {f'{found.bytes_per_day:,}' if found.bytes_per_day else 'no limit'}")


@rescind_edge.command()
@folder_option
@json_option
def doctor(folder: Path, as_json: bool) -> None:
    """Try each link from here to the coordinator, and name the one that is broken."""
    shell.report_findings(Device(folder).doctor(), as_json)


def _by_class(rows: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in rows.items())
