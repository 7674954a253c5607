"""The commands that report flows, and that correct what was reported."""

import gc
import signal
import threading
from collections.abc import Iterator
from contextlib import closing
from datetime import datetime, timezone
from functools import partial
from pathlib import Path
from typing import Annotated

import msgspec
from typer import Argument, Option

from edge_sdk.common.cli import options, shell
from edge_sdk.common.cli.options import (
    HERE,
    Again,
    AsJson,
    DeviceFolder,
    path_argument,
    path_option,
)
from edge_sdk.common.cli.shell import say, tell
from edge_sdk.detection.answers import Detection
from edge_sdk.detection.findings import Finding
from edge_sdk.detection.following import STANDARD_INPUT
from edge_sdk.detection.output import Format, Output
from edge_sdk.device import Device
from protocol.errors import InvalidInput
from protocol.settings import in_words

OutputFile = Annotated[
    Path | None,
    path_option("--output", metavar="FILE", help="Append to this file, which may be rotated."),
]
OutputFormat = Annotated[Format, Option("--format", help="With ecs, Elastic Common Schema.")]


def detect(
    file: Annotated[Path, path_argument("FILE", "A file of flows, or a sensor's log.")],
    everything: Annotated[bool, Option("--all", help="Print benign flows too.")] = False,
    follow: Annotated[
        bool, Option("--follow", help="Go on as the log grows and rotates, until stopped.")
    ] = False,
    explain: Annotated[
        bool, Option("--explain", help="Add the few features that decided each answer.")
    ] = False,
    group: Annotated[
        float | None,
        Option(metavar="SECONDS", help="Fold an alert's repeats within so long into one line."),
    ] = None,
    unfamiliar: Annotated[
        bool, Option("--unfamiliar", help="Also report flows unlike this site's benign rows.")
    ] = False,
    findings: Annotated[
        bool, Option("--findings", help="Print one record for each host and kind of behaviour.")
    ] = False,
    output: OutputFile = None,
    form: OutputFormat = "json",
    folder: DeviceFolder = HERE,
) -> None:
    """Print a JSON line for each flow that looks like an attack. FILE may be - for a pipe."""
    if findings and (everything or explain or group is not None):
        raise InvalidInput("--all, --explain and --group are for single alerts, not for --findings")
    gc.set_threshold(20_000)  # or each batch of flows would set off several collections
    device, bad_rows = Device(folder), shell.BadRows()
    live = follow or str(file) == STANDARD_INPUT
    found: Iterator[Detection | Finding]
    if findings:
        find = partial(device.watch, stop=stop_on_signal()) if live else partial(device.find)
        found = find(file, on_bad_row=bad_rows)
    else:
        read = partial(device.follow, stop=stop_on_signal()) if live else partial(device.detect)
        found = read(
            file,
            keep_benign=everything,
            explain=explain,
            group=group,
            unfamiliar=unfamiliar,
            only_alerts=not everything,
            on_bad_row=bad_rows,
        )
    with closing(Output(output, form, live=live)) as out:
        for record in found:
            if follow and isinstance(record, Detection) and record.time is None:
                now = datetime.now(timezone.utc).isoformat(timespec="microseconds")
                record = msgspec.structs.replace(record, time=now)
            out.write(record)
    flows = device.flows_read
    if bad_rows.count and not flows:
        raise InvalidInput(f"no row of {file} could be read; see the lines above")
    if bad_rows.count:
        say(f"{bad_rows.count:,} bad rows were skipped", aside=True)
    elif not (flows or follow):
        say(f"{file} holds no flows", aside=True)


def label(
    ids: Annotated[list[str], Argument(metavar="IDS...", help="Of flows, or of findings.")],
    name: options.TrueClass,
    share: options.Share = False,
    again: Again = False,
    folder: DeviceFolder = HERE,
    as_json: AsJson = False,
) -> None:
    """Store flows under their right class, by the ids that `detect` or `run` printed."""
    device = Device(folder)
    flows, local = device.label(ids, name, again=again, share=share), device.status().local
    lines = [f"{flows:,} stored as {name}. The next training run learns from them."]
    if local and not share:
        lines.append(
            "It leaves out benign rows that the fleet calls attacks, unless you add --share. This "
            f"site has {local:,}, which teach only its own correction."
        )
    tell(as_json, {"flows": flows}, *lines)


def add_silence(
    address: options.SilencedAddress,
    port: options.SilencedPort = None,
    name: options.SilencedClass = None,
    until: options.SilencedUntil = None,
    folder: DeviceFolder = HERE,
    as_json: AsJson = False,
) -> None:
    """Report some flows no more, on this device alone. No model learns from it."""
    added = Device(folder).silence(address, port=port, label=name, until=until)
    tell(as_json, added, f"Silence {added.id}: flows {in_words(added)}")


def list_silences(folder: DeviceFolder = HERE, as_json: AsJson = False) -> None:
    """Show the silences, and how many flows each has kept quiet."""
    silences = Device(folder).silences()
    lines = [
        f"{each.id}  {in_words(each)}{', ordered' if each.is_ordered else ''}: {each.flows:,} flows"
        for each in silences
    ]
    tell(as_json, silences, *lines or ["There are no silences."])


def remove_silence(
    silence: Annotated[str, Argument(metavar="ID", help="From `silence list`.")],
    folder: DeviceFolder = HERE,
) -> None:
    """Report those flows again."""
    Device(folder).unsilence(silence)
    say(f"Silence {silence} is removed.")


def stop_on_signal() -> threading.Event:
    """The first signal lets the lines in hand finish, so that a restart repeats none."""
    stop = threading.Event()

    def handle(number: int, _: object) -> None:
        signal.signal(number, signal.default_int_handler)
        # Not here: this thread may be holding the event's lock.
        threading.Thread(target=stop.set).start()

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, handle)
    return stop
