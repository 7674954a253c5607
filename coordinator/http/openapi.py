"""The OpenAPI description of the table of operations."""

from typing import Any

import msgspec

from coordinator.http.bodies import Body
from coordinator.http.operations import OPERATIONS, File, Operation
from coordinator.http.refusals import Problem
from protocol.release import RELEASE

Json = dict[str, Any]

KEY_HEADER = "Idempotency-Key"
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


def describe() -> Json:
    operations = OPERATIONS.values()
    answers = (op.returns for op in operations if not isinstance(op.returns, File))
    kinds = [*dict.fromkeys([Problem, *answers, *(op.body for op in operations)])]
    found, components = msgspec.json.schema_components(
        kinds, ref_template="#/components/schemas/{name}"
    )
    schemas = dict(zip(kinds, found, strict=True))
    return {
        "openapi": "3.1.0",
        "info": {"title": "Rescind", "version": RELEASE},
        "paths": {
            op.path: {op.method.lower(): _operation(op, schemas, components)} for op in operations
        },
        "components": {
            "schemas": components,
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }


def _operation(operation: Operation, schemas: dict[Any, Json], components: Json) -> Json:
    def json(kind: Any) -> Json:
        return {"application/json": {"schema": schemas[kind]}}

    returns, body = operation.returns, operation.body
    answer = {returns.media_type: Json()} if isinstance(returns, File) else json(returns)
    described: Json = {
        "operationId": operation.name,
        "summary": operation.about,
        "security": [{"token": [operation.role]}],
        "parameters": [_KEY] * (operation.logs is not None),
        "responses": {
            "200": {"description": "Done, or queued.", "content": answer},
            **{s: {"description": why, "content": json(Problem)} for s, why in _REFUSALS.items()},
        },
    }
    if operation.method == "GET":
        described["parameters"] = [
            {
                "name": name,
                "in": "path" if in_path else "query",
                "required": in_path,
                "schema": each,
            }
            for name, each in components[body.__name__]["properties"].items()
            for in_path in [f"{{{name}}}" in operation.path]
        ]
    elif body is not Body:
        described["requestBody"] = {"required": True, "content": json(body)}
    return described
