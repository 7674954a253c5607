"""The API, the monitoring and the console as one application."""

from http import HTTPStatus

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from coordinator.console.gate import failure
from coordinator.console.routes import console_routes
from coordinator.http.office import Office
from coordinator.http.refusals import Refused
from coordinator.http.routes import api_routes, monitoring_routes, problem
from coordinator.service.monitoring import Troubles
from protocol.errors import RescindError

HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Cache-Control": "no-store",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def application(office: Office, troubles: Troubles, service_pid: int) -> Starlette:
    async def refuse(request: Request, error: Exception) -> Response:
        is_a_program = request.url.path.startswith(("/api/", "/health", "/metrics"))
        return (problem if is_a_program else failure)(_explained(error))

    app = Starlette(
        routes=[
            *api_routes(office),
            *monitoring_routes(office, troubles, service_pid),
            *console_routes(office),
        ],
        exception_handlers=dict.fromkeys((RescindError, HTTPException, Exception), refuse),
    )
    app.router.redirect_slashes = False  # behind a proxy, that would lead to http://
    return app


def _explained(error: Exception) -> RescindError:
    if isinstance(error, RescindError):
        return error
    if isinstance(error, HTTPException):
        status = HTTPStatus(error.status_code)
        is_lost = status == HTTPStatus.NOT_FOUND
        return Refused(status, "this address was not found" if is_lost else error.detail.lower())
    return Refused(HTTPStatus.INTERNAL_SERVER_ERROR, "the server failed; its log says why")
