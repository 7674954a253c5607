"""`withdraw`: count, ask, wait, and say no more than the receipt does. And `purge`."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer
from msgspec.structs import replace
from typer import Argument, Option

from edge_sdk.common.cli import options
from edge_sdk.common.cli.shell import confirm, say, say_json
from edge_sdk.common.storage.layout import KEY_FILE
from edge_sdk.common.verification import verify
from edge_sdk.device import Device
from protocol.errors import InvalidInput
from protocol.origins import Calendar
from protocol.receipts.selector import Found, in_words, reference_warnings
from protocol.receipts.statement import sum_up


def withdraw(
    context: typer.Context,
    rows: Annotated[
        Path | None, options.path_option(help="Withdraw only the flows in this file.")
    ] = None,
    addresses: options.Addresses = None,
    more: Annotated[list[str] | None, Argument(hidden=True)] = None,  # after --address's first
    since: options.Since = None,
    until: options.Until = None,
    keep_out: options.KeepOut = False,
    time_zone: options.TimeZone = None,
    dates: options.Dates = None,
    reference: options.Reference = "",
    dry_run: options.DryRun = False,
    yes: options.Yes = False,
    timeout: Annotated[
        float | None, Option(min=0, metavar="SECONDS", help="Stop waiting after this long.")
    ] = None,
    folder: options.DeviceFolder = options.HERE,
    as_json: options.AsJson = False,
) -> None:
    """Ask to be forgotten, and wait for the receipt."""
    if more and not addresses:
        context.fail(f"Got unexpected extra argument ({more[0]})")
    device, flows, addresses = Device(folder), 0, [*(addresses or []), *(more or [])]
    selected, searched = "", Found()
    if addresses or (since, until) != (None, None):
        selected = in_words(addresses, since, until, Calendar.of(time_zone))
        searched = device.search(addresses, since=since, until=until, time_zone=time_zone)
    earlier = len(device.status().withdrawals)

    def before(count: int) -> None:
        nonlocal flows
        flows, what = count, _what_goes(count, rows, selected)
        for line in (*_besides(searched), *reference_warnings(reference, addresses)):
            say(line, aside=as_json or not dry_run)
        if dry_run:
            say(f"This would withdraw and wipe {what}.", aside=as_json)
            if as_json:
                say_json(replace(searched, flows=count) if selected else {"flows": count})
            raise typer.Exit
        if not yes:
            _ask(f"Withdraw and wipe {what}? This cannot be undone", rows)
        say(
            f"Waiting for the coordinator to forget {_flows(count)}. "
            "The request stands if you stop.",
            aside=True,
        )

    receipt = device.withdraw(
        rows,
        addresses=addresses,
        since=since,
        until=until,
        keep_out=keep_out,
        reference=reference,
        timeout=timeout,
        on_count=before,
        time_zone=time_zone,
        dates=dates,
    )
    if filed := device.status().withdrawals[earlier:]:  # flows may have come since the question
        flows = filed[0].withdrawal.rows
    removal = verify(receipt, folder / KEY_FILE).removal
    waited = (
        each for each in device.status().withdrawals if each.request == removal.request.number
    )
    opening = next((each.opening for each in waited), "")
    if as_json:
        facts = {"forgetting_shown": removal.is_shown, "strength": removal.strength}
        opened = {"opening": opening} if opening else {}
        return say_json({"receipt": str(receipt), "flows": flows} | facts | opened)
    wiped = f"Wiped {_flows(flows)}" if flows or filed else "Withdrawn and wiped earlier"
    if (erased := removal.erased) and erased.found.unsearched:
        wiped += f"; {_flows(erased.found.unsearched)} had no address or time to search by"
    say(f"{wiped}. By {removal.method}: {sum_up(removal)}. The receipt is {receipt}")
    if opening:
        say(f"For the asker alone: `verify --address` needs --opening {opening}")


def purge(
    logs: Annotated[
        list[Path], options.path_argument("LOG...", "Rotated EVE logs, perhaps in gzip.")
    ],
    folder: options.DeviceFolder = options.HERE,
    as_json: options.AsJson = False,
) -> None:
    """Take the flows that were erased here out of logs that Suricata no longer writes."""
    device = Device(folder)
    purged = {str(log): device.purge(log) for log in logs}
    if as_json:
        return say_json(purged)
    for log, count in purged.items():
        say(f"{log}: {count:,} events deleted")


def _besides(found: Found) -> Iterator[str]:
    if found.unsearched:
        yield f"{_flows(found.unsearched)} cannot be searched, for want of an address or a time."
    if found.remembered:
        yield f"Detection remembers {_flows(found.remembered)} more, which go too."


def _flows(count: int) -> str:
    return "1 flow" if count == 1 else f"{count:,} flows"


def _what_goes(count: int, rows: Path | None, selected: str) -> str:
    if selected:
        return f"{_flows(count)} {selected}"
    if rows:
        return f"{_flows(count)} that match the rows in {rows}"
    return f"this device, its {_flows(count)} and its model"


def _ask(question: str, rows: Path | None) -> None:
    if sys.stdin and sys.stdin.isatty():
        confirm(question)
        return
    say(f"{question} [y/N]", aside=True)
    if not (answer := _piped_answer(rows)):
        raise InvalidInput("nobody is there to confirm this; add --yes, or look with --dry-run")
    if answer.strip().lower() not in (b"y", b"yes"):
        raise typer.Abort


def _piped_answer(rows: Path | None) -> bytes:
    """Empty if standard input has ended, is closed, or was the rows."""
    try:
        if not sys.stdin or (rows and _is_standard_input(rows)):
            return b""
        return sys.stdin.buffer.readline(80)
    except OSError:  # as under nohup, which opens it for writing
        return b""


def _is_standard_input(path: Path) -> bool:
    try:
        return os.path.samestat(path.stat(), os.fstat(sys.stdin.fileno()))
    except OSError:
        return False
