"""Limits, silences and labels for gateways, and who has applied them."""

from typing import TypedDict

from starlette.responses import Response

from coordinator.operations.settings import AddSilence, Label, RemoveSilence, SetLimits
from coordinator.server.console.context import Page, Pager, RequestContext
from coordinator.status import orders
from protocol.errors import InvalidInput
from protocol.settings import RANGES, UNFAMILIAR

_EVERYONE = "*"  # no group can have this name


class _Scope(TypedDict):
    devices: list[str]
    group: str | None
    everyone: bool


def show(context: RequestContext) -> Response:
    report = orders.report(context.store)
    return context.show(
        "orders.html",
        policies=Pager.of(report.policies, context.query),
        labels=Pager.of(report.labels, context.query, "labels"),
        groups=report.groups,
        classes=context.overview.fleet.classes,
        unfamiliar=UNFAMILIAR,
        everyone=_EVERYONE,
    )


def limit(context: RequestContext) -> Response:
    given = {name: context.number(name) for name in RANGES if context.text(name)}
    context.run(SetLimits(given, **_scope(context)))
    return _ordered(context)


def unset(context: RequestContext) -> Response:
    kind, _, name = context.text("scope").partition(" ")
    scope = _Scope(
        devices=[name] if kind == "device" else [],
        group=name if kind == "group" else None,
        everyone=not name,
    )
    context.run(SetLimits({context.text("limit"): None}, **scope))
    return _ordered(context)


def silence(context: RequestContext) -> Response:
    label, until = (context.text(name) or None for name in ("silenced", "until"))
    address, port = context.text("address"), context.number("port")
    context.run(AddSilence(address, port, label, until, **_scope(context)))
    return _ordered(context)


def unsilence(context: RequestContext) -> Response:
    context.run(RemoveSilence(context.text("id")))
    return _ordered(context)


def label(context: RequestContext) -> Response:
    site, finding, name = map(context.text, ("site", "finding", "label"))
    context.run(Label(site, finding, name, context.flag("share")))
    return _ordered(context)


def _scope(context: RequestContext) -> _Scope:
    devices, whom = context.words("devices"), context.text("whom")
    if bool(devices) == bool(whom):
        raise InvalidInput("choose a group or name some sites, but not both")
    is_for_all = whom == _EVERYONE
    return _Scope(devices=devices, group=None if is_for_all else whom or None, everyone=is_for_all)


def _ordered(context: RequestContext) -> Response:
    return context.go("/orders", "Ordered. A gateway that is away gets it when it is back.")


PAGES = [
    Page("GET /orders", show, for_groups=True),
    *(
        Page(f"POST /orders/{handler.__name__}", handler, show, for_groups=True)
        for handler in (limit, unset, silence, unsilence, label)
    ),
]
