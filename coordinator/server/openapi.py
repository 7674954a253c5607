"""The OpenAPI description of the commands that have a route."""

from typing import Any

import msgspec

from coordinator.operations.command import KEY_HEADER, PREFIX, Command
from coordinator.operations.refusals import Problem
from protocol.release import RELEASE

Json = dict[str, Any]

_KEY = {
    "name": KEY_HEADER,
    "in": "header",
    "description": "Any text that is new for each change. Calls with one key make one change.",
    "schema": {"type": "string"},
}
_REFUSALS = {
    "401": "There is no token, or a wrong one.",
    "403": "The token's role is too small.",
    "default": "The call was refused, or failed.",
}


def offered() -> list[tuple[str, str, type[Command[Any]]]]:
    """The method and the path of each command that has a route."""
    routes = ((kind.spec.route.split(), kind) for kind in Command.by_name.values())
    return [(route[0], PREFIX + route[1], kind) for route, kind in routes if route]


def describe() -> Json:
    commands = [kind for *_, kind in offered()]
    answers = (kind.returns() for kind in commands if not kind.spec.download)
    kinds = [*dict.fromkeys([Problem, *answers, *commands])]
    found, components = msgspec.json.schema_components(
        kinds, ref_template="#/components/schemas/{name}"
    )
    schemas = dict(zip(kinds, found, strict=True))
    return {
        "openapi": "3.1.0",
        "info": {"title": "Rescind", "version": RELEASE},
        "paths": {
            path: {method.lower(): _operation(method, kind, schemas, components)}
            for method, path, kind in offered()
        },
        "components": {
            "schemas": components,
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }


def _operation(
    method: str, command: type[Command[Any]], schemas: dict[Any, Json], components: Json
) -> Json:
    def json(kind: Any) -> Json:
        return {"application/json": {"schema": schemas[kind]}}

    spec, arguments = command.spec, components[command.__name__]["properties"]
    answer = {spec.download[0]: Json()} if spec.download else json(command.returns())
    described: Json = {
        "operationId": spec.name,
        "summary": command.__doc__,
        "security": [{"token": [spec.role]}],
        "parameters": [] if spec.logs is None else [_KEY],
        "responses": {
            "200": {"description": "Done, or queued.", "content": answer},
            **{s: {"description": why, "content": json(Problem)} for s, why in _REFUSALS.items()},
        },
    }
    if method == "GET":
        for name, schema in arguments.items():
            in_path = f"{{{name}}}" in spec.route
            where = {"in": "path" if in_path else "query", "required": in_path}
            described["parameters"].append({"name": name, **where, "schema": schema})
    elif arguments:
        described["requestBody"] = {"required": True, "content": json(command)}
    return described
