"""The `withdraw` command: count, ask, wait, and say no more than the receipt does."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from edge_sdk.common.cli.options import (
    HERE,
    AsJson,
    DeviceFolder,
    DryRun,
    Yes,
    path_option,
)
from edge_sdk.common.cli.selecting import Addresses, KeepOut, Reference, Since, Until
from edge_sdk.common.cli.shell import confirm, say, say_json
from edge_sdk.common.storage.layout import KEY_FILE
from edge_sdk.common.verification import verify
from edge_sdk.device import Device
from protocol.receipts.selector import Selector
from protocol.receipts.statement import sum_up


def withdraw(
    context: typer.Context,
    rows: Annotated[Path | None, path_option(help="Withdraw only the flows in this file.")] = None,
    addresses: Addresses = None,
    more: Annotated[list[str] | None, Argument(hidden=True)] = None,  # after --address's first
    since: Since = None,
    until: Until = None,
    keep_out: KeepOut = False,
    reference: Reference = "",
    dry_run: DryRun = False,
    yes: Yes = False,
    timeout: Annotated[
        float | None, Option(min=0, metavar="SECONDS", help="Stop waiting after this long.")
    ] = None,
    folder: DeviceFolder = HERE,
    as_json: AsJson = False,
) -> None:
    """Ask to be forgotten, and wait for the receipt."""
    if more and not addresses:
        context.fail(f"Got unexpected extra argument ({more[0]})")
    device, flows, addresses = Device(folder), 0, [*(addresses or []), *(more or [])]
    selected = ""
    if addresses or (since, until) != (None, None):
        selected = Selector.of(bytes(16), addresses, since, until).describe(addresses)
    earlier = len(device.status().withdrawals)

    def before(count: int) -> None:
        nonlocal flows
        flows, what = count, _what_goes(count, rows, selected)
        if dry_run:
            say(f"This would withdraw and wipe {what}.", aside=as_json)
            if as_json:
                say_json({"flows": count})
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
    )
    if filed := device.status().withdrawals[earlier:]:  # flows may have come since the question
        flows = filed[0].withdrawal.rows
    found = verify(receipt, folder / KEY_FILE)
    shown, strength = found.forgetting_shown, found.removal.strength
    if as_json:
        return say_json(
            {
                "receipt": str(receipt),
                "flows": flows,
                "forgetting_shown": shown,
                "strength": strength,
            }
        )
    wiped = f"Wiped {_flows(flows)}" if flows or filed else "Withdrawn and wiped earlier"
    verdict = sum_up(strength, shown and strength != "suppressed")
    if (erased := found.removal.erased) and erased.found.unsearched:
        wiped += f"; {_flows(erased.found.unsearched)} had no address or time to search by"
    say(f"{wiped}. By {found.removal.method}: {verdict}. The receipt is {receipt}")


def _flows(count: int) -> str:
    return f"{count:,} flow{'s' * (count != 1)}"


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
        say("warning: there is no input, so this goes ahead unconfirmed; give --yes", aside=True)
    elif answer.strip().lower() not in (b"y", b"yes"):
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
