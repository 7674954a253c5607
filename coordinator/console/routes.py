"""Every page of the console. A viewer may GET, and only an operator may POST."""

from functools import partial
from pathlib import Path

from starlette.responses import Response
from starlette.routing import BaseRoute, Mount, Route
from starlette.staticfiles import StaticFiles

from coordinator.console.gate import Gate, Page
from coordinator.console.pages import fleet, investigate, models, requests, sites
from coordinator.console.rendering import stylesheet
from coordinator.http.office import Office

_STUDY = partial(Page, home=investigate.start, is_slow=True, takes_flows=True)
PAGES = [
    Page("GET /", fleet.show),
    Page("GET /changes", fleet.changes),
    Page("GET /report", fleet.report, is_slow=True),
    Page("POST /doctor", fleet.doctor, fleet.show, is_slow=True),
    Page("GET /sites", sites.index),
    Page("POST /sites", sites.enrol, sites.index),
    Page("GET /sites/{name}", sites.show),
    Page("POST /sites/{name}/pause", sites.pause, sites.show),
    Page("POST /sites/{name}/resume", sites.resume, sites.show),
    Page("POST /sites/{name}/ticket", sites.new_ticket, sites.show),
    Page("POST /sites/{name}/revoke", sites.revoke, sites.show),
    Page("POST /sites/{name}/remove", sites.remove, sites.show),
    Page("GET /models", models.show),
    Page("POST /models/train", models.train, models.show),
    Page("POST /models/schedule", models.schedule, models.show),
    Page("POST /models/evaluate", models.evaluate, models.show, is_slow=True),
    Page("POST /models/promote", models.promote, models.show),
    Page("POST /models/discard", models.discard, models.show),
    Page("POST /models/rollback", models.roll_back, models.show),
    Page("GET /investigate", investigate.start),
    _STUDY("POST /investigate/blame", investigate.blame),
    _STUDY("POST /investigate/trial", investigate.trial),
    Page("GET /requests", requests.index),
    Page("POST /requests/erase", requests.erase, requests.index, is_slow=True),
    Page("POST /requests/class", requests.forget_class, requests.index, is_slow=True),
    Page("GET /requests/{request:id}", requests.show),
    Page("POST /requests/{request:id}/retry", requests.retry, requests.show),
    Page("POST /requests/{request:id}/close", requests.close, requests.show),
    Page("GET /requests/{request:id}/certificate", requests.certificate, is_slow=True),
    Page("GET /requests/{request:id}/bundle", requests.bundle, is_slow=True),
]


def console_routes(office: Office) -> list[BaseRoute]:
    gate = Gate(office)
    return [
        Route("/sign-in", gate.sign_in, methods=["GET", "POST"]),
        Route("/sign-out", gate.sign_out, methods=["POST"]),
        Route("/static/console.css", Response(stylesheet(), media_type="text/css")),
        Mount("/static", StaticFiles(directory=Path(__file__).with_name("static"))),
        *(
            Route(path, partial(gate.serve, page), methods=[method])
            for page in PAGES
            for method, path in [page.route.split()]
        ),
    ]
