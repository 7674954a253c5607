"""The sites: each one's quality and health, and enrolling, pausing and removing it."""

from base64 import b64encode
from typing import Any

from starlette.responses import Response

from coordinator import reports
from coordinator.console import history
from coordinator.console.alerts import tallies
from coordinator.console.paging import Pager
from coordinator.console.visit import Question, Visit
from coordinator.web import wording
from protocol.errors import InvalidInput

_MOST_AT_ONCE = 50
_REQUESTS_SHOWN = 5


def index(visit: Visit) -> Response:
    groups, wanted = visit.overview.groups, visit.query.get("name", "").strip().lower()
    group = asked if (asked := visit.query.get("show", "")) in groups else "all"
    found = [site for site in groups[group] if wanted in site.name] if wanted else groups[group]
    return visit.show(
        "sites.html",
        pager=Pager.of(found, visit.query),
        groups=groups,
        group=group,
        takes_passwords=_takes_passwords(visit),
    )


def show(visit: Visit) -> Response:
    store, member = visit.store, visit.store.member(visit.named["name"])
    overview = visit.overview if member.name in visit.overview.sites else visit.lookout.refresh()
    judged = history.of_site(store, member.name, list(overview.models.values()))
    numbers = member.requests[: -_REQUESTS_SHOWN - 1 : -1]
    return visit.show(
        "site.html",
        site=overview.sites[member.name],
        fleet=overview.fleet,
        alerts=tallies(reports.alerts(store, member.name)),
        judged=judged,
        charts={figure: history.chart(judged, figure) for figure in ("detected", "false_alarms")},
        requests=[
            reports.request(store, store.requests[number], with_sites=False) for number in numbers
        ],
    )


def enrol(visit: Visit) -> Response:
    if not 1 <= len(names := visit.words("names")) <= _MOST_AT_ONCE:
        raise InvalidInput(f"give 1 to {_MOST_AT_ONCE} names; `rescind enroll` takes more")
    return _tickets(visit, names=names)


def new_ticket(visit: Visit) -> Response:
    member = visit.store.member(visit.named["name"])
    if visit.has_typed(member.name):
        return _tickets(visit, names=[member.name], replace=True)
    effects = [
        f"Whoever joins with it becomes {member.name}, and the old keys stop working.",
        "Where the fleet issues certificates, the gateway's is revoked at once.",
    ]
    title, back = f"Make a new ticket for {member.name}?", f"/sites/{member.name}"
    question = Question(title, effects, member.name, "Make the ticket", back)
    return visit.ask(question, "reissue.html", takes_passwords=_takes_passwords(visit))


def pause(visit: Visit) -> Response:
    name, before = visit.named["name"], str(visit.store.release.entry.version)
    version = visit.perform("pause", names=[name]).version
    effect = "What it taught stays in" if version == before else "What it taught is left out of"
    return visit.go(f"/sites/{name}", f"Paused {name}. {effect} model {version}.")


def resume(visit: Visit) -> Response:
    version = visit.perform("resume", names=[name := visit.named["name"]]).version
    return visit.go(f"/sites/{name}", f"Resumed {name}. Model {version} is in service.")


def revoke(visit: Visit) -> Response:
    if visit.has_typed(name := visit.store.member(visit.named["name"]).name):
        visit.perform("revoke", names=[name])
        return visit.go(f"/sites/{name}", f"Revoked {name}.")
    effects = [
        f"{name} is shut out at once, and gets no more models and no order to wipe.",
        "What it taught stays in the model until you remove it.",
        "Only a new ticket, with new keys, lets it back in.",
    ]
    return visit.ask(Question(f"Revoke {name}?", effects, name, "Revoke", f"/sites/{name}"))


def remove(visit: Visit) -> Response:
    name = visit.named["name"]
    request = visit.perform(
        "forget",
        devices=[name],
        compromised=visit.flag("compromised"),
        reference=visit.text("reference"),
        dry_run=not visit.has_typed(name),
    )
    if visit.has_typed(name):
        return visit.go(f"/requests/{request.number}")
    effects = wording.consequences(request)
    return visit.ask(Question(f"Remove {name}?", effects, name, "Remove", f"/sites/{name}"))


def _takes_passwords(visit: Visit) -> bool:
    return bool(visit.store.credentials.access.username)


def _tickets(visit: Visit, **fields: Any) -> Response:
    """They are in the page itself, since the server keeps none."""
    login = {"broker_user": visit.text("user"), "broker_password": visit.form.get("password", "")}
    tickets = visit.perform("enroll", **fields, **login)
    encoded = {name: b64encode(ticket).decode() for name, ticket in tickets.items()}
    return visit.show("tickets.html", tickets=encoded)
