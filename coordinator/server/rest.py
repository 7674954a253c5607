"""A route for each command, and `/health` and `/metrics`."""

from functools import partial
from http import HTTPStatus
from typing import Any

import msgspec
from msgspec.structs import asdict
from starlette.convertors import IntegerConvertor, register_url_convertor
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from coordinator.operations import uploads
from coordinator.operations.command import KEY_HEADER, PREFIX, Command
from coordinator.operations.refusals import Problem, headers_of, require_fleet, status_of
from coordinator.server import openapi
from coordinator.server.limits import MOST_BODY_BYTES, bounded
from coordinator.server.state import AppState
from coordinator.status import monitoring
from coordinator.store.changes import Author
from coordinator.store.tokens import Role
from edge_sdk.common.cli.shell import to_json
from protocol.errors import InvalidInput, RescindError

_MOST_UPLOADED_BYTES = MOST_BODY_BYTES + uploads.MOST_BYTES * 4 // 3  # in base64


class _Id(IntegerConvertor):
    regex = "[0-9]{1,100}"  # Python refuses to read a number of thousands of digits


register_url_convertor("id", _Id())


def api_routes(state: AppState) -> list[Route]:
    description = Response(msgspec.json.encode(openapi.describe()), media_type="application/json")
    return [Route(f"{PREFIX}/openapi.json", description)] + [
        Route(path.replace("}", ":id}"), partial(_answer, state, kind), methods=[method])
        for method, path, kind in openapi.offered()
    ]


def monitoring_routes(state: AppState, troubles: monitoring.Troubles, pid: int) -> list[Route]:
    """Of the service, whose process is `pid`."""

    async def health(request: Request) -> Response:
        """A probe has no token, so it learns only whether all is well."""
        is_told = "authorization" in request.headers and _caller(state, request, "viewer")
        status, body = monitoring.health(troubles(), with_reasons=bool(is_told))
        return Response(body, status, media_type="application/json")

    def measure() -> bytes:
        with state.look() as store:
            return monitoring.metrics(store, troubles, pid)

    async def metrics(request: Request) -> Response:
        if (author := _caller(state, request, "viewer")[0]).groups:
            require_fleet(author.name)
        return Response(await state.looks.run(measure), media_type=monitoring.METRICS_TYPE)

    return [Route("/health", health), Route("/metrics", metrics)]


def problem(error: RescindError) -> Response:
    return Response(
        to_json(Problem.of(error)), status_of(error), headers_of(error), "application/json"
    )


def download(command: Command[Any], content: bytes) -> Response:
    media_type, name = command.spec.download or ("", "")
    headers = {"Content-Disposition": f'attachment; filename="{name.format_map(asdict(command))}"'}
    return Response(content, headers=headers, media_type=media_type)


async def _answer(state: AppState, kind: type[Command[Any]], request: Request) -> Response:
    author, secret = _caller(state, request, kind.spec.role)
    command, key = await _command(kind, request), request.headers.get(KEY_HEADER, "")
    result = await state.pool_for(command).run(lambda: state.execute(command, author, secret, key))
    if kind.spec.download:
        return download(command, result)
    return Response(to_json(result), HTTPStatus.OK, media_type="application/json")


def _caller(state: AppState, request: Request, role: Role) -> tuple[Author, str]:
    """No cookie counts here, so no other site can make a browser call the API."""
    scheme, _, secret = request.headers.get("authorization", "").partition(" ")
    secret = secret.strip() if scheme.lower() == "bearer" else ""
    token = state.authenticator.identify(secret, state.address_of(request))
    state.authenticator.admit(token, role)
    return Author(token.name, token.role, "API", token.groups), secret


async def _command(kind: type[Command[Any]], request: Request) -> Any:
    given: dict[str, Any] = {**request.query_params, **request.path_params}
    try:
        if request.method != "POST":
            return msgspec.convert(given, kind, strict=False)
        if given:  # `?dry_run=true` must not be overlooked
            raise InvalidInput("a POST takes its arguments as JSON, and none in the address")
        most = _MOST_UPLOADED_BYTES if kind.takes_files() else MOST_BODY_BYTES
        return msgspec.json.decode(await bounded(request, most).body() or b"{}", type=kind)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise InvalidInput(f"{str(error)[:300]}; see {PREFIX}/openapi.json") from error
