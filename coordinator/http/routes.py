"""The server's side of the table of operations, and `/health` and `/metrics`."""

from functools import partial
from http import HTTPStatus
from typing import Any

import msgspec
from starlette.convertors import IntegerConvertor, register_url_convertor
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from coordinator.access.changes import Author
from coordinator.access.tokens import Role
from coordinator.http import openapi, uploads
from coordinator.http.bodies import Body
from coordinator.http.clerk import Caller
from coordinator.http.limits import MOST_BODY_BYTES, bounded
from coordinator.http.office import Office
from coordinator.http.operations import OPERATIONS, PREFIX, File, Operation
from coordinator.http.refusals import Problem, headers_of, status_of
from coordinator.service import monitoring
from edge_sdk.common.cli.shell import to_json
from protocol.errors import InvalidInput, RescindError

_MOST_UPLOADED_BYTES = MOST_BODY_BYTES + uploads.MOST_BYTES * 4 // 3  # in base64


class _Id(IntegerConvertor):
    regex = "[0-9]{1,100}"  # Python refuses to read a number of thousands of digits


register_url_convertor("id", _Id())


def api_routes(office: Office) -> list[Route]:
    description = msgspec.json.encode(openapi.describe())
    return [
        Route(f"{PREFIX}/openapi.json", Response(description, media_type="application/json")),
        *(
            Route(op.path.replace("}", ":id}"), partial(_answer, office, op), methods=[op.method])
            for op in OPERATIONS.values()
        ),
    ]


def monitoring_routes(office: Office, troubles: monitoring.Troubles, pid: int) -> list[Route]:
    """Of the service, whose process is `pid`."""

    async def health(request: Request) -> Response:
        """A probe has no token, so it learns only whether all is well."""
        is_told = "authorization" in request.headers and _caller(office, request, "viewer")
        status, body = monitoring.health(troubles(), with_reasons=bool(is_told))
        return Response(body, status, media_type="application/json")

    def measure() -> bytes:
        with office.look() as store:
            return monitoring.metrics(store, troubles, pid)

    async def metrics(request: Request) -> Response:
        _caller(office, request, "viewer")
        return Response(await office.looks.run(measure), media_type=monitoring.METRICS_TYPE)

    return [Route("/health", health), Route("/metrics", metrics)]


def problem(error: RescindError) -> Response:
    return Response(
        to_json(Problem.of(error)), status_of(error), headers_of(error), "application/json"
    )


def download(content: bytes, name: str, media_type: str) -> Response:
    headers = {"Content-Disposition": f'attachment; filename="{name}"'}
    return Response(content, headers=headers, media_type=media_type)


async def _answer(office: Office, operation: Operation, request: Request) -> Response:
    caller = _caller(office, request, operation.role)
    body = await _body(operation, request)
    key = request.headers.get(openapi.KEY_HEADER, "")
    result = await office.perform(caller, operation, body, key)
    if isinstance(file := operation.returns, File):
        return download(result, file.name.format_map(request.path_params), file.media_type)
    return Response(to_json(result), HTTPStatus.OK, media_type="application/json")


def _caller(office: Office, request: Request, role: Role) -> Caller:
    """No cookie counts here, so no other site can make a browser call the API."""
    scheme, _, secret = request.headers.get("authorization", "").partition(" ")
    secret = secret.strip() if scheme.lower() == "bearer" else ""
    token = office.doorkeeper.identify(secret, office.address_of(request))
    office.doorkeeper.admit(token, role)
    return Caller(Author(token.name, token.role, "API"), secret)


async def _body(operation: Operation, request: Request) -> Body:
    given: dict[str, Any] = {**request.query_params, **request.path_params}
    try:
        if operation.method == "GET":
            return msgspec.convert(given, operation.body, strict=False)
        if given:  # `?dry_run=true` must not be overlooked
            raise InvalidInput("a POST takes its arguments as JSON, and none in the address")
        most = _MOST_UPLOADED_BYTES if operation.body.uploads() else MOST_BODY_BYTES
        return msgspec.json.decode(
            await bounded(request, most).body() or b"{}", type=operation.body
        )
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise InvalidInput(f"{str(error)[:300]}; see {PREFIX}/openapi.json") from error
