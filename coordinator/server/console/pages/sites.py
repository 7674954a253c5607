"""The sites: each one's quality and health, and enrolling, pausing and removing it."""

from base64 import b64encode

from starlette.responses import Response

from coordinator.operations.incidents import Pause, Resume
from coordinator.operations.removal import Forget
from coordinator.operations.setup import Enroll, Revoke
from coordinator.server.console import history
from coordinator.server.console.context import Page, Pager, Question, RequestContext
from coordinator.server.console.history import tallies
from coordinator.status import removals, reports
from protocol.errors import InvalidInput

_MOST_AT_ONCE = 50
_REQUESTS_SHOWN = 5


def index(context: RequestContext) -> Response:
    groups, wanted = context.overview.groups, context.query.get("name", "").strip().lower()
    group = asked if (asked := context.query.get("show", "")) in groups else "all"
    found = [site for site in groups[group] if wanted in site.name] if wanted else groups[group]
    return context.show(
        "sites.html",
        pager=Pager.of(found, context.query),
        groups=groups,
        group=group,
        takes_passwords=_takes_passwords(context),
    )


def show(context: RequestContext) -> Response:
    store, member = context.store, context.store.member(context.named["name"])
    overview = (
        context.overview if member.name in context.overview.sites else context.cache.refresh()
    )
    judged = history.of_site(store, member.name, list(overview.models.values()))
    numbers = member.requests[: -_REQUESTS_SHOWN - 1 : -1]
    return context.show(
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


def enrol(context: RequestContext) -> Response:
    if not 1 <= len(names := context.words("names")) <= _MOST_AT_ONCE:
        raise InvalidInput(f"give 1 to {_MOST_AT_ONCE} names; `rescind enroll` takes more")
    return _tickets(context, names)


def new_ticket(context: RequestContext) -> Response:
    member = context.store.member(context.named["name"])
    if context.has_typed(member.name):
        return _tickets(context, [member.name], replace=True)
    effects = [
        f"Whoever joins with it becomes {member.name}, and the old keys stop working.",
        "Where the fleet issues certificates, the gateway's is revoked at once.",
    ]
    title, back = f"Make a new ticket for {member.name}?", f"/sites/{member.name}"
    question = Question(title, effects, member.name, "Make the ticket", back)
    return context.ask(question, "reissue.html", takes_passwords=_takes_passwords(context))


def pause(context: RequestContext) -> Response:
    name, before = context.named["name"], str(context.store.release.entry.version)
    version = context.run(Pause([name])).version
    effect = "What it taught stays in" if version == before else "What it taught is left out of"
    return context.go(f"/sites/{name}", f"Paused {name}. {effect} model {version}.")


def resume(context: RequestContext) -> Response:
    version = context.run(Resume([name := context.named["name"]])).version
    return context.go(f"/sites/{name}", f"Resumed {name}. Model {version} is in service.")


def revoke(context: RequestContext) -> Response:
    if context.has_typed(name := context.store.member(context.named["name"]).name):
        context.run(Revoke([name]))
        return context.go(f"/sites/{name}", f"Revoked {name}.")
    effects = [
        f"{name} is shut out at once, and gets no more models and no order to wipe.",
        "What it taught stays in the model until you remove it.",
        "Only a new ticket, with new keys, lets it back in.",
    ]
    return context.ask(Question(f"Revoke {name}?", effects, name, "Revoke", f"/sites/{name}"))


def remove(context: RequestContext) -> Response:
    name = context.named["name"]
    forget = Forget(
        [name],
        compromised=context.flag("compromised"),
        reference=context.text("reference"),
        dry_run=not context.has_typed(name),
    )
    request = context.run(forget)
    if context.has_typed(name):
        return context.go(f"/requests/{request.number}")
    effects = removals.consequences(request)
    return context.ask(Question(f"Remove {name}?", effects, name, "Remove", f"/sites/{name}"))


def _takes_passwords(context: RequestContext) -> bool:
    return bool(context.store.credentials.access.username)


def _tickets(context: RequestContext, names: list[str], *, replace: bool = False) -> Response:
    """They are in the page itself, since the server keeps none."""
    user, password = context.text("user"), context.form.get("password", "")
    tickets = context.run(Enroll(names, replace, user, password))
    encoded = {name: b64encode(ticket).decode() for name, ticket in tickets.items()}
    return context.show("tickets.html", tickets=encoded)


PAGES = [
    Page("GET /sites", index),
    Page("POST /sites", enrol, index),
    Page("GET /sites/{name}", show),
    Page("POST /sites/{name}/pause", pause, show),
    Page("POST /sites/{name}/resume", resume, show),
    Page("POST /sites/{name}/ticket", new_ticket, show),
    Page("POST /sites/{name}/revoke", revoke, show),
    Page("POST /sites/{name}/remove", remove, show),
]
