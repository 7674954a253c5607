"""The first page, with what needs attention, and the pages about the fleet as a whole."""

from starlette.responses import Response

from coordinator.operations.looking import Report
from coordinator.operations.upkeep import Doctor
from coordinator.server.console.context import Page, Pager, RequestContext
from coordinator.status.concerns import Topic, summaries

_GLIMPSE = 5
_LINKS: dict[Topic, tuple[str, str]] = {
    "requests": ("See the requests", "/requests"),
    "sites": ("See the sites", "/sites?show=attention"),
    "held": ("Compare the models", "/models"),
    "training": ("Go to training", "/models#train"),
}


def show(context: RequestContext) -> Response:
    overview = context.overview
    evaluation, told = overview.fleet.evaluation, summaries(overview.fleet.concerns, _GLIMPSE)
    return context.show(
        "fleet.html",
        fleet=overview.fleet,
        has_sites=bool(overview.sites),
        tasks=[each for each in told if overview.sites or each.kind.is_grave],
        links=_LINKS,
        weakest=evaluation.sites[:_GLIMPSE] if evaluation else [],
        changes=context.store.changes.latest(0, _GLIMPSE),
    )


def changes(context: RequestContext) -> Response:
    log = context.store.changes
    return context.show("changes.html", pager=Pager.fetching(log.latest, len(log), context.query))


def report(context: RequestContext) -> Response:
    return context.download(Report())


def doctor(context: RequestContext) -> Response:
    return context.show("doctor.html", findings=context.run(Doctor()))


PAGES = [
    Page("GET /", show),
    Page("GET /changes", changes),
    Page("GET /report", report, is_slow=True),
    Page("POST /doctor", doctor, show, is_slow=True),
]
