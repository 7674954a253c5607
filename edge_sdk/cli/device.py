"""The commands that join a fleet, take part in it, and look after the device."""

import ctypes
import logging
import threading
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Option

from edge_sdk.cli.detection import OutputFile, OutputFormat, stop_on_signal
from edge_sdk.common.cli import logs, options, shell
from edge_sdk.common.cli.shell import say, say_json, tell
from edge_sdk.common.learning.inference import DETECTS_NOTHING
from edge_sdk.common.readers.admission import Added
from edge_sdk.detection.output import Output
from edge_sdk.device import Device
from protocol.errors import InvalidInput, RescindError

_M_ARENA_MAX = -8
_RETRY_SECONDS = 5.0


def join(
    ticket: Annotated[Path, options.path_argument("TICKET", "The file from `rescind enroll`.")],
    folder: options.DeviceFolder = options.HERE,
    as_json: options.AsJson = False,
) -> None:
    """Join a fleet. The ticket works once."""
    status = Device.join(ticket, folder).status()
    tell(
        as_json,
        status,
        f"Joined fleet {status.fleet} as {status.name}. Next: rescind-edge add FILE --dir {folder}",
    )


def add(
    files: options.FlowFiles,
    label: options.Label = None,
    alerts: options.Alerts = None,
    skip_bad_rows: options.SkipBadRows = False,
    again: options.Again = False,
    relabel: options.Relabel = False,
    time_zone: options.TimeZone = None,
    dates: options.Dates = None,
    folder: options.DeviceFolder = options.HERE,
    as_json: options.AsJson = False,
) -> None:
    """Store labelled flows on this device. Each file is stored whole or not at all."""
    take = partial(Device(folder).add, label=label, alerts=alerts or (), again=again)

    def add_file(file: Path, may_relabel: bool) -> Added:
        on_bad_row = shell.BadRows() if skip_bad_rows else None
        return take(
            file, on_bad_row=on_bad_row, time_zone=time_zone, dates=dates, relabel=may_relabel
        )

    shell.add_files(files, add_file, relabel, as_json)


def run(
    follow: Annotated[
        Path | None,
        options.path_option(
            metavar="LOG", help="Also report findings in this log, and learn its ordinary flows."
        ),
    ] = None,
    output: OutputFile = None,
    form: OutputFormat = "json",
    folder: options.DeviceFolder = options.HERE,
    log_format: options.LogFormat = "text",
) -> None:
    """Train with the fleet and receive models, until stopped."""
    if output and not follow:
        raise InvalidInput("--output is for the findings of --follow; name the sensor's log too")
    logs.start(log_format)
    with suppress(AttributeError):  # only glibc has it, and a heap for each thread costs a MiB
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)
    with suppress(KeyboardInterrupt), Device(folder) as device:
        if follow:
            with closing(Output(output, form, live=True)) as out:
                _watch(device, follow, out)
        else:
            device.wait()


def _watch(device: Device, log_file: Path, out: Output) -> None:
    """The agent goes on whatever becomes of detection, since it must carry out erasures."""
    stop, failures, told = stop_on_signal(), list[Exception](), ""

    def await_agent() -> None:
        try:
            device.wait()
        except Exception as error:
            failures.append(error)
        stop.set()

    threading.Thread(target=await_agent, daemon=True).start()
    while not stop.is_set():
        try:
            for finding in device.watch(log_file, stop, learn=True, on_bad_row=shell.BadRows()):
                out.write(finding)
            break
        except RescindError as error:
            if told != (told := str(error)):
                logging.getLogger("rescind.device").error("nothing is being detected: %s", error)
            stop.wait(_RETRY_SECONDS)
    if failures:
        raise failures[0]


def status(folder: options.DeviceFolder = options.HERE, as_json: options.AsJson = False) -> None:
    """Show what this device holds."""
    report = Device(folder).status()
    if as_json:
        return say_json(report)
    standing = "removed from" if report.removed else "in"
    say(f"{report.name}, {standing} fleet {report.fleet} at {report.broker}")
    say(f"Agent: {'running' if report.running else 'not running'}")
    say(f"Model: {report.model or 'none'}")
    if report.witnessed:
        say(f"It has checked and cosigned the release of {report.witnessed}.")
    for alarm in report.alarms:
        say(f"ALARM: {alarm}. Tell the fleet's auditor.")
    if report.detects_nothing:
        say(f"This model {DETECTS_NOTHING}.")
    say(f"Rows: {shell.by_class(report.rows) or 'none'}")
    if report.sampled:
        say(f"Rolling sample: {report.sampled:,} of the distinct benign rows")
    for warning in report.warnings:
        say(f"WARNING: {warning}")
    if report.set_aside:
        say(f"Set aside until the model has their class again: {shell.by_class(report.set_aside)}")
    say(f"Today: {report.bytes_today:,} bytes")
    for pending in report.withdrawals:
        asked = f"{pending.withdrawal.rows:,} rows ({pending.withdrawal.scope})"
        say(f"Withdrawal of {asked}: {pending.state} {pending.note}".strip())
        if pending.opening:
            say(f"  Its opening, for `verify --address`: {pending.opening}")
    for receipt in report.receipts:
        say(f"Receipt: {receipt}")


def limits(
    threads: options.Threads = None,
    rows: options.Rows = None,
    bytes_per_day: options.BytesPerDay = None,
    keep_days: options.KeepDays = None,
    origins: Annotated[
        bool | None, Option(help="Keep each flow's addresses and time, by which erasures find it.")
    ] = None,
    share_alerts: Annotated[
        bool | None, Option(help="Send the coordinator hourly counts of alerts by class.")
    ] = None,
    keep_alive: options.KeepAlive = None,
    orders: Annotated[
        bool | None, Option(help="Take limits, silences and labels from the fleet's operator.")
    ] = None,
    folder: options.DeviceFolder = options.HERE,
    as_json: options.AsJson = False,
) -> None:
    """Show or change what the agent may use, and what the device keeps."""
    found = Device(folder).limit(
        threads=threads,
        rows=rows,
        bytes_per_day=bytes_per_day,
        keep_days=keep_days,
        origins=origins,
        share_alerts=share_alerts,
        keep_alive=keep_alive,
        orders=orders,
    )
    if as_json:
        return say_json(found)
    say(f"Threads: {found.threads}")
    say(f"Rows: {found.rows:,}")
    say(f"Bytes a day: {f'{found.bytes_per_day:,}' if found.bytes_per_day else 'no limit'}")
    say(f"Days that a flow is kept: {found.keep_days or 'no limit'}")
    say(f"Addresses and times: {'kept' if found.origins else 'not kept'}")
    say(f"Hourly counts of alerts: {'shared' if found.share_alerts else 'not shared'}")
    say(f"Keep-alive: {found.keep_alive} s")
    say(f"The operator's orders: {'taken' if found.orders else 'refused'}")


def doctor(folder: options.DeviceFolder = options.HERE, as_json: options.AsJson = False) -> None:
    """Try each link from here to the coordinator, and name the one that is broken."""
    shell.report_diagnoses(Device(folder).doctor(), as_json)
