"""Options that both the coordinator's and the device's commands take."""

import logging
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

HERE = Path()
_PANEL = "By address or period"

Addresses = Annotated[
    list[str] | None,
    Option(
        "--address", metavar="IP|CIDR...", help="Flows to or from these.", rich_help_panel=_PANEL
    ),
]
Since = Annotated[
    str | None,
    Option(
        "--from",
        metavar="TIME",
        help="In ISO 8601, such as 2026-03-04T09:30.",
        rich_help_panel=_PANEL,
    ),
]
Until = Annotated[
    str | None,
    Option(
        "--to",
        metavar="TIME",
        help="Until this time, or the end of this day.",
        rich_help_panel=_PANEL,
    ),
]
KeepOut = Annotated[
    bool,
    Option("--keep-out", help="Also refuse the addresses' future flows.", rich_help_panel=_PANEL),
]
TimeZone = Annotated[
    str | None, Option(metavar="ZONE", help="Of times that name none.  [default: this machine's]")
]
Dates = Annotated[
    str | None,
    Option(metavar="day-first|month-first", help="How the file writes dates like 04/03/2026."),
]
Reference = Annotated[str, Option(metavar="TEXT", help="For the receipt, such as a case number.")]


def path_option(*flags: str, help: str, metavar: str = "PATH", **settings: Any) -> Any:
    # typer would ask access(2), which overlooks the capability that deploy/rescind-edge reads with.
    return Option(*flags, help=help, metavar=metavar, readable=False, **settings)


def path_argument(metavar: str, help: str) -> Any:
    return Argument(metavar=metavar, help=help, readable=False)


def _log_more(asked: bool) -> None:
    if asked:
        logging.getLogger("rescind").setLevel(logging.DEBUG)


DEVICE_VARIABLE = "RESCIND_EDGE_DIR"
DeviceFolder = Annotated[
    Path, path_option("--dir", envvar=DEVICE_VARIABLE, help="The device's folder.")
]

AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
Verbose = Annotated[
    bool, Option("--verbose", callback=_log_more, help="Log more, and show tracebacks.")
]
LogFormat = Annotated[Literal["text", "json"], Option(help="Of the log on standard error.")]
DryRun = Annotated[bool, Option("--dry-run", help="Only say what would go.")]
Yes = Annotated[bool, Option("--yes", help="Do not ask.")]

FlowFiles = Annotated[
    list[Path], path_argument("FILES...", "Files of flows, sensors' logs or captures.")
]
Label = Annotated[
    str | None,
    Option(
        "--class",
        metavar="NAME",
        help="The class of every flow, or with --alerts of those that raised one.",
    ),
]
ALERTS = "Label flows by the alerts in this EVE log. With PATH:2, only severities 1 and 2 count."
Alerts = Annotated[list[Path] | None, path_option(help=ALERTS)]
SkipBadRows = Annotated[bool, Option("--skip-bad-rows", help="Take a file's other rows.")]
Again = Annotated[
    bool, Option("--again", help="Also take flows that were withdrawn and have their receipt.")
]


Relabel = Annotated[
    bool, Option("--relabel", help="Give flows that are held already their new class, unasked.")
]


Threads = Annotated[int | None, Option(min=1, metavar="N", help="For training, and for detection.")]
Rows = Annotated[int | None, Option(min=1, metavar="N", help="The most distinct rows to store.")]
BytesPerDay = Annotated[
    int | None, Option(min=0, metavar="N", help="Train no more after these; 0: any.")
]
KeepDays = Annotated[
    int | None, Option(min=0, metavar="N", help="Withdraw flows that are older; 0: never.")
]
KeepAlive = Annotated[
    int | None, Option(metavar="SECONDS", help="Between signs of life; more saves bytes.")
]

SilencedAddress = Annotated[str, Option(metavar="IP|CIDR", help="Flows to or from this.")]
SilencedPort = Annotated[int | None, Option(metavar="N", help="Only those to this port.")]
SilencedClass = Annotated[
    str | None, Option("--class", metavar="NAME", help="Only this class, or unfamiliar.")
]
SilencedUntil = Annotated[
    str | None, Option(metavar="DATE", help="Until this time, or the end of this day.")
]
TrueClass = Annotated[str, Option("--class", metavar="NAME", help="What these flows really are.")]
Share = Annotated[
    bool, Option("--share", help="Teach the whole fleet that such attacks are benign.")
]
