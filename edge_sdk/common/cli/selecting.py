"""The options by which both programs name flows to erase, and note who asked."""

from typing import Annotated

from typer import Option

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
    str | None,
    Option(metavar="ZONE", help="Of times that name none.  [default: this machine's]"),
]
Dates = Annotated[
    str | None,
    Option(metavar="day-first|month-first", help="How the file writes dates like 04/03/2026."),
]
Reference = Annotated[str, Option(metavar="TEXT", help="For the receipt, such as a case number.")]
