"""Lists and figures in a sentence."""

from collections.abc import Sequence
from datetime import timedelta

OLD_AGENT = "it has an old agent; upgrade it"


def abridged(items: list[str], most: int = 20) -> str:
    return ", ".join(items[:most]) + f" and {len(items) - most:,} more" * (len(items) > most)


def percentages(values: Sequence[float | None]) -> str:
    """One figure, or how it goes from one model to the next."""
    return " > ".join(f"{value:.1f}%" for value in values if value is not None) or "-"


def age(time: timedelta) -> str:
    seconds = time.total_seconds()
    for unit, size in (("days", 86_400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * size:
            return f"{seconds // size:.0f} {unit}"
    return f"{max(seconds, 0):.0f} s"
