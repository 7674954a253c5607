"""The console's templates, on top of the report's."""

from datetime import datetime
from functools import cache

import jinja2
from markupsafe import Markup
from starlette.responses import HTMLResponse

from coordinator.console.paging import PAGE_SIZE
from coordinator.store.records import now
from coordinator.web import report
from coordinator.wording import age
from edge_sdk.common.storage.files import legible


def render(template: str, status: int, **values: object) -> HTMLResponse:
    return HTMLResponse(legible(_environment().get_template(template).render(values)), status)


def stylesheet() -> str:
    return _environment().get_template("console.css").render()


@cache
def _environment() -> jinja2.Environment:
    environment = report.environment()
    packages = ("coordinator.console", "coordinator.web")
    environment.loader = jinja2.ChoiceLoader([jinja2.PackageLoader(name) for name in packages])
    environment.auto_reload = False
    environment.globals.update(most_sites=PAGE_SIZE)
    environment.filters.update(ago=_ago, verbatim=Markup.escape)
    return environment


def _ago(moment: datetime | None) -> str:
    if moment is None:
        return "never"
    return "just now" if (now() - moment).total_seconds() < 120 else f"{age(now() - moment)} ago"
