"""Stored scores, alert counts and requests, read at a cost that does not grow with the fleet."""

from collections import Counter
from dataclasses import dataclass, replace
from datetime import datetime, timedelta

import msgspec

from coordinator.status import reports, site_reports
from coordinator.status.charts import Chart, line_chart
from coordinator.status.reports import AlertReport, ModelReport, RequestReport
from coordinator.status.site_reports import Figures, SiteReport
from coordinator.store.folder import Store
from coordinator.store.records import now
from coordinator.store.scores import SiteScore

_MODELS_BACK = 30


@dataclass(frozen=True)
class Judged:
    model: ModelReport
    figures: Figures


def of_site(store: Store, name: str, models: list[ModelReport]) -> list[Judged]:
    """How the latest models did there, each when it was released."""
    latest = {model.version: model for model in models[-_MODELS_BACK:]}
    places = ", ".join("?" * len(latest))
    query = f"SELECT occasion, record FROM scores WHERE site = ? AND occasion IN ({places})"
    found = {site.name: site.candidate for site in _scores(store, query, name, *latest)}
    return [Judged(model, figures) for v, model in latest.items() if (figures := found.get(v))]


def chart(history: list[Judged], figure: str) -> Chart | None:
    known = [each for each in history if getattr(each.figures, figure) is not None]
    if len(known) < 2:
        return None
    drawn = line_chart([getattr(each.figures, figure) for each in known])
    return replace(drawn, steps=[(x, known[int(n) - 1].model.version) for x, n in drawn.steps])


def count_sites(store: Store, version: str) -> int:
    query = "SELECT count(*) FROM scores WHERE occasion = ?"
    return int(store.database.execute(query, version)[0][0])


def some_sites(store: Store, version: str, skip: int, count: int) -> list[SiteReport]:
    """Before and after that release. They are chosen by name, since a ranking would need all."""
    query = "SELECT site, record FROM scores WHERE occasion = ? ORDER BY site LIMIT ? OFFSET ?"
    return sorted(_scores(store, query, version, count, skip), key=lambda site: site.name)


def latest_requests(store: Store, skip: int, count: int) -> list[RequestReport]:
    query = "SELECT key FROM requests ORDER BY key DESC LIMIT ? OFFSET ?"
    numbers = store.database.execute(query, count, skip)
    return [
        reports.request(store, store.requests[number], with_sites=False) for (number,) in numbers
    ]


def _scores(store: Store, query: str, *parameters: object) -> list[SiteReport]:
    rows = store.database.execute(query, *parameters)
    cells = {key: msgspec.msgpack.decode(record, type=SiteScore).cells for key, record in rows}
    return site_reports.compared(cells, store.model.classes) if cells else []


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
