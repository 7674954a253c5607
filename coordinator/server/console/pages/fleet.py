"""The first page, with what needs attention, and the pages about the fleet as a whole."""

from starlette.responses import Response

from coordinator.operations.looking import Report
from coordinator.operations.settings import Acknowledge
from coordinator.operations.upkeep import Doctor
from coordinator.server.console.context import Page, Pager, RequestContext
from coordinator.server.console.pages import sites
from coordinator.status.concerns import Topic, summaries

_GLIMPSE = 5
_OF_GROUPS = ("requests", "sites")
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
        links={
            t: link for t, link in _LINKS.items() if not context.token.groups or t in _OF_GROUPS
        },
        acknowledged=summaries(overview.fleet.acknowledged, _GLIMPSE),
        weakest=evaluation.sites[:_GLIMPSE] if evaluation else [],
        changes=context.store.changes.latest(0, _GLIMPSE),
    )


def acknowledge(context: RequestContext) -> Response:
    """All of a kind, or only at the site whose page asks."""
    subjects = [name] if (name := context.named.get("name")) else []
    context.run(Acknowledge(context.text("kind"), subjects))
    return context.go(context.home, "Acknowledged. It will show again if it comes up anew.")


def changes(context: RequestContext) -> Response:
    log = context.store.changes
    return context.show("changes.html", pager=Pager.fetching(log.latest, len(log), context.query))


def report(context: RequestContext) -> Response:
    return context.download(Report())


def doctor(context: RequestContext) -> Response:
    return context.show("doctor.html", findings=context.run(Doctor()))


PAGES = [
    Page("GET /", show, for_groups=True),
    Page("POST /acknowledge", acknowledge, show, for_groups=True),
    Page("POST /sites/{name}/acknowledge", acknowledge, sites.show, for_groups=True),
    Page("GET /changes", changes),
    Page("GET /report", report, is_slow=True),
    Page("POST /doctor", doctor, show, is_slow=True),
]
