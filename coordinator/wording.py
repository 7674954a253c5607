"""Lists and figures in a sentence."""

from collections.abc import Sequence
from datetime import datetime, timedelta

OLD_AGENT = "it has an old agent; upgrade it"


def abridged(items: list[str], most: int = 20) -> str:
    listed = ", ".join(items[:most])
    return f"{listed} and {len(items) - most:,} more" if len(items) > most else listed


def counted(count: int, one: str, several: str = "") -> str:
    return f"1 {one}" if count == 1 else f"{count:,} {several or one + 's'}"


def percentages(values: Sequence[float | None]) -> str:
    """One figure, or how it goes from one model to the next."""
    return " > ".join(f"{value:.1f}%" for value in values if value is not None) or "-"


def age(time: timedelta) -> str:
    seconds = time.total_seconds()
    for unit, size in (("days", 86_400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * size:
            return f"{seconds // size:.0f} {unit}"
    return f"{max(seconds, 0):.0f} s"


def moment(when: datetime | None) -> str:
    return f"{when:%Y-%m-%d %H:%M} UTC" if when else ""
