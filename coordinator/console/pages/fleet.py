"""The first page, with what needs attention, and the pages about the fleet as a whole."""

from starlette.responses import Response

from coordinator.access.changes import ChangeLog
from coordinator.console.attention import tasks
from coordinator.console.paging import Pager
from coordinator.console.visit import Visit
from coordinator.http.routes import download

_GLIMPSE = 5


def show(visit: Visit) -> Response:
    overview = visit.overview
    evaluation = overview.fleet.evaluation
    return visit.show(
        "fleet.html",
        fleet=overview.fleet,
        has_sites=bool(overview.sites),
        tasks=tasks(overview),
        weakest=evaluation.sites[:_GLIMPSE] if evaluation else [],
        changes=ChangeLog(visit.store.database).latest(0, _GLIMPSE),
    )


def changes(visit: Visit) -> Response:
    log = ChangeLog(visit.store.database)
    return visit.show("changes.html", pager=Pager.fetching(log.latest, len(log), visit.query))


def report(visit: Visit) -> Response:
    return download(visit.perform("report"), "report.html", "text/html")


def doctor(visit: Visit) -> Response:
    return visit.show("doctor.html", findings=visit.perform("doctor"))
