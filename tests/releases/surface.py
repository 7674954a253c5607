"""List what the Rescind on the path offers its users, one fact a line.

A later release must list every line again. This file names little but what is public, and finds
the rest by looking. Its argument is a copy of the kept `exact` fleet.
"""

import importlib
import inspect
import io
import json
import os
import pkgutil
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import get_args, get_type_hints
from unittest.mock import patch

import msgspec

PROGRAMS = {"rescind": "coordinator", "rescind-edge": "edge_sdk", "rescind-bench": "benchmarks"}
PACKAGES = ["coordinator", "edge_sdk", "protocol"]
# In order, and all without a broker.
LINES = [
    "rescind status --dir fleet --json",
    "rescind devices --dir fleet --json",
    "rescind requests --dir fleet --json",
    "rescind models --dir fleet --json",
    "rescind classes list --dir fleet --json",
    "rescind report --out report.html --dir fleet --json",
    "rescind export 1 --out exported --dir fleet --json",
    "rescind backup copy --dir fleet --json",
    "rescind enroll another --dir fleet --json",
    "rescind revoke another --dir fleet --json",
    "rescind train --rounds 1 --no-wait --dir fleet --json",
    "rescind forget --device d3 --dry-run --dir fleet --json",
    "rescind forget --device d3 --yes --no-wait --dir fleet --json",
    "rescind forget --device nobody --yes --dir fleet",
    "rescind forget --dir fleet",
    "rescind train --rounds 1 --dir fleet",
    "rescind verify bundle --dir fleet --json",
    "rescind-edge status --dir devices/d3 --json",
    "rescind-edge limits --threads 2 --dir devices/d3 --json",
    "rescind-edge detect flows.csv --all --dir devices/d3",
    "rescind-edge label {id} --class Benign --dir devices/d3 --json",
    "rescind-edge add flows.csv --dir devices/d3 --json",
    "rescind-edge verify bundle --strict --dir devices/d3 --json",
    "rescind-edge verify flows.csv --dir devices/d3",
    "rescind-edge status --dir nowhere",
    "rescind-edge limits --threads 0 --dir devices/d3",
    "rescind-edge nothing",
]


def call(line):
    """The exit status and the output of a command, in this process."""
    sys.argv = line.split()
    out = io.TextIOWrapper(io.BytesIO(), write_through=True)
    with redirect_stdout(out), redirect_stderr(io.TextIOWrapper(io.BytesIO())):
        try:
            importlib.import_module(f"{PROGRAMS[sys.argv[0]]}.cli").main()
        except SystemExit as ended:
            return ended.code, out.buffer.getvalue()
    raise AssertionError(f"{line} gave no exit status")


def outputs():
    for line in LINES:
        status, printed = call(line.format(id=Path("id").read_text()))
        yield f"{line}: exits with {status}"
        if printed:
            first, _ = json.JSONDecoder().raw_decode(printed.decode())
            yield from (f"{line}: prints {key}" for key in keys(first, depth=2))


def keys(value, depth):
    """Deeper ones are those of a struct, which `fields` lists."""
    if isinstance(value, list):
        yield from (f"[]{key}" for item in value for key in keys(item, depth))
    elif isinstance(value, dict) and depth:
        for name, item in value.items():
            yield f".{name}"
            yield from (f".{name}{key}" for key in keys(item, depth - 1))


def root_command(name):
    """What the program's `main` would run, be it click's or typer's."""
    module = importlib.import_module(f"{PROGRAMS[name]}.cli")
    with patch.object(module, "run") as run:
        module.main()
    (root,) = run.call_args.args
    if hasattr(root, "params"):
        return root
    return importlib.import_module("typer.main").get_command(root)


def commands(line, command):
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    names = {each.name: f"argument {place}" for place, each in enumerate(arguments, 1)}
    required = []
    for each in command.params:
        for name in [names[each.name]] if each in arguments else each.opts + each.secondary_opts:
            many = each.multiple or each.nargs == -1
            takes = "nothing" if getattr(each, "is_flag", False) else "many" if many else "one"
            yield f"{line} {name}: takes {takes}"
            if isinstance(each.default, str | int | float | Path) and each.default:
                yield f"{line} {name}: defaults to {each.default}"
            if each.envvar:
                yield f"{line} {name}: reads {each.envvar}"
            for choice in getattr(each.type, "choices", ()):
                yield f"{line} {name}: may be {choice}"
            required += [name] * each.required
    yield f"{line}: requires {', '.join(sorted(required)) or 'nothing'}"
    for name, inner in getattr(command, "commands", {}).items():
        yield from commands(f"{line} {name}", inner)


def exports(package):
    for name in package.__all__:
        path, thing = f"{package.__name__}.{name}", getattr(package, name)
        yield f"{path}: is exported"
        if inspect.isfunction(thing):
            yield from signature(path, thing)
        elif issubclass(thing, Exception):
            yield from (f"{path}: is a {base.__name__}" for base in thing.__mro__[1:-2])
        elif issubclass(thing, msgspec.Struct):
            yield from fields(path, msgspec.inspect.type_info(thing))
        else:
            yield from members(path, thing)


def members(path, kind):
    for name in {*dir(kind), *getattr(kind, "__annotations__", ())}:
        if not name.startswith("_") or (name in ("__init__", "__enter__") and name in vars(kind)):
            yield f"{path}.{name}: exists"
            # A workbench is handed to its user, who never makes one.
            made_by_rescind = (kind.__name__, name) == ("Workbench", "__init__")
            if inspect.isroutine(member := getattr(kind, name, None)) and not made_by_rescind:
                yield from signature(f"{path}.{name}", member)


def signature(path, function):
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for place, each in enumerate(parameters, 1):
        if each.kind == each.VAR_POSITIONAL:
            yield f"{path}: takes any number from place {place}"
            continue
        yield f"{path}: takes {each.name}"
        if each.kind != each.KEYWORD_ONLY:
            yield f"{path}: takes {each.name} in place {place}"
        if each.default is not each.empty:
            yield f"{path}: {each.name} defaults to {each.default!r}"
    required = [p.name for p in parameters if p.default is p.empty and p.kind != p.VAR_POSITIONAL]
    yield f"{path}: requires {', '.join(required) or 'nothing'}"
    returned = inspect.signature(function).return_annotation
    for kind in (returned, *get_args(returned)):
        if isinstance(kind, type) and issubclass(kind, msgspec.Struct):
            yield from fields(f"{path}()", msgspec.inspect.type_info(kind))
        elif isinstance(kind, type) and issubclass(kind, tuple):
            yield from (f"{path}().{name}: exists" for name in get_type_hints(kind))
        elif kind in (int, str, Path):
            yield f"{path}: returns {kind.__name__}"


def fields(path, kind, *, wire=False):
    """A struct's name may change. What it holds may not, nor the keys that it is written with."""
    if isinstance(kind, msgspec.inspect.StructType):
        for place, each in enumerate(kind.fields):
            key = place if kind.array_like else each.encode_name
            name = key if wire else each.name
            yield f"{path}.{name}: has the key {key}"
            yield from fields(f"{path}.{name}", each.type, wire=wire)
        if wire:
            required = sorted(each.encode_name for each in kind.fields if each.required)
            yield f"{path}: requires {', '.join(required) or 'nothing'}"
    elif isinstance(kind, msgspec.inspect.LiteralType):
        yield from (f"{path}: may be {value}" for value in kind.values)
    for name in ("item_type", "value_type", "types"):
        inner = getattr(kind, name, ())
        for each in inner if isinstance(inner, tuple) else [inner]:
            yield from fields(path, each, wire=wire)


def tags():
    """Messages, steps and log entries."""
    import protocol

    for module in pkgutil.walk_packages(protocol.__path__, "protocol."):
        importlib.import_module(module.name)
    for kind in descendants(msgspec.Struct):
        config = kind.__struct_config__
        if kind.__module__.startswith("protocol.") and config.tag and kind.__name__[0] != "_":
            path = f"wire {config.tag_field}={config.tag}"
            yield from fields(path, msgspec.inspect.type_info(kind), wire=True)


def routes():
    """The HTTP API, as its OpenAPI description has it."""
    description = importlib.import_module("coordinator.http.openapi").describe()

    def shape(path, schema):
        if "$ref" in schema:
            schema = description["components"]["schemas"][schema["$ref"].rpartition("/")[2]]
        for name, inner in schema.get("properties", {}).items():
            yield f"{path}.{name}: exists"
            yield from shape(f"{path}.{name}", inner)
        for inner in [*schema.get("anyOf", []), *filter(None, [schema.get("items")])]:
            yield from shape(path, inner)

    for address, methods in description["paths"].items():
        for method, operation in methods.items():
            route = f"{method.upper()} {address}"
            yield f"{route}: is for {operation['security'][0]['token'][0]}"
            yield from (f"{route}: takes {p['name']}" for p in operation.get("parameters", []))
            parts = {"body": operation.get("requestBody"), "answer": operation["responses"]["200"]}
            for name, part in parts.items():
                for form in part["content"].values() if part else ():
                    yield from shape(f"{route} {name}", form.get("schema", {}))


def descendants(kind):
    return [each for child in kind.__subclasses__() for each in (child, *descendants(child))]


def main():
    os.chdir(sys.argv[1])
    facts = {*outputs(), *tags(), *routes()}
    for name in PROGRAMS:
        facts.update(commands(name, root_command(name)))
    for name in PACKAGES:
        facts.update(exports(importlib.import_module(name)))
    print(*sorted(facts), sep="\n")


if __name__ == "__main__":
    main()
