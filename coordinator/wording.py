"""Lists and figures in a sentence."""

from collections.abc import Sequence


def abridged(items: list[str], most: int = 20) -> str:
    return ", ".join(items[:most]) + f" and {len(items) - most:,} more" * (len(items) > most)


def percentages(values: Sequence[float | None]) -> str:
    """One figure, or how it goes from one model to the next."""
    return " > ".join(f"{value:.1f}%" for value in values if value is not None) or "-"
