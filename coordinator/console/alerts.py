"""A site's hourly alert counts, summed by class."""

from collections import Counter
from dataclasses import dataclass
from datetime import datetime, timedelta

from coordinator.reports import AlertReport
from coordinator.store.records import now


@dataclass(frozen=True)
class Tally:
    label: str
    last_day: int
    day_before: int
    latest: datetime  # the start of the last hour that had one


def tallies(counts: list[AlertReport]) -> list[Tally]:
    """The class with the most alerts in the last 24 hours comes first."""
    border = now() - timedelta(days=1)
    sums = Counter[tuple[str, bool]]()
    for each in counts:
        sums[each.label, each.hour > border] += each.alerts
    latest = {each.label: each.hour for each in sorted(counts, key=lambda each: each.hour)}
    found = [Tally(name, sums[name, True], sums[name, False], at) for name, at in latest.items()]
    return sorted(found, key=lambda tally: (-tally.last_day, tally.label))
