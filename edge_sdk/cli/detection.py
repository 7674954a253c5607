"""The commands that report flows, and that correct what was reported."""

import signal
import sys
import threading
from datetime import datetime, timezone
from functools import partial
from pathlib import Path
from typing import Annotated

import msgspec
from typer import Argument, Option

from edge_sdk.common.cli import shell
from edge_sdk.common.cli.options import HERE, Again, AsJson, DeviceFolder, path_argument
from edge_sdk.common.cli.shell import say, tell
from edge_sdk.detection.following import STANDARD_INPUT
from edge_sdk.device import Device
from protocol.errors import InvalidInput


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
    folder: DeviceFolder = HERE,
) -> None:
    """Print a JSON line for each flow that looks like an attack. FILE may be - for a pipe."""
    device, bad_rows, flows = Device(folder), shell.BadRows(), 0
    live = follow or str(file) == STANDARD_INPUT
    read = partial(device.follow, stop=_stop_on_signal()) if live else partial(device.detect)
    found = read(
        file,
        keep_benign=everything,
        explain=explain,
        group=group,
        unfamiliar=unfamiliar,
        on_bad_row=bad_rows,
    )
    encode, out = msgspec.json.Encoder().encode, sys.stdout.buffer
    for detection in found:
        flows += 1
        if everything or detection.alert:
            if follow and detection.time is None:
                now = datetime.now(timezone.utc).isoformat(timespec="microseconds")
                detection = msgspec.structs.replace(detection, time=now)
            out.write(encode(detection) + b"\n")
            if live:
                out.flush()
    if bad_rows.count and not flows:
        raise InvalidInput(f"no row of {file} could be read; see the lines above")
    if bad_rows.count:
        say(f"{bad_rows.count:,} bad rows were skipped", aside=True)
    elif not (flows or follow):
        say(f"{file} holds no flows", aside=True)


def label(
    ids: Annotated[list[str], Argument(metavar="IDS...", help="The flows.")],
    name: Annotated[str, Option("--class", metavar="NAME", help="What these flows really are.")],
    again: Again = False,
    folder: DeviceFolder = HERE,
    as_json: AsJson = False,
) -> None:
    """Store flows under their right class, by the ids that `detect` printed."""
    flows = Device(folder).label(ids, name, again=again)
    tell(
        as_json,
        {"flows": flows},
        f"{flows:,} stored as {name}. The next training run learns from them.",
    )


def _stop_on_signal() -> threading.Event:
    """The first signal lets the lines in hand finish, so that a restart repeats none."""
    stop = threading.Event()

    def handle(number: int, _: object) -> None:
        signal.signal(number, signal.default_int_handler)
        # Not here: this thread may be holding the event's lock.
        threading.Thread(target=stop.set).start()

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, handle)
    return stop
