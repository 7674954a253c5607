"""The sites: each one's quality and health, and enrolling, pausing and removing it."""

from base64 import b64encode

from starlette.responses import Response

from coordinator.models import family_of
from coordinator.operations.incidents import Pause, Resume, Trial
from coordinator.operations.removal import Forget
from coordinator.operations.settings import Group
from coordinator.operations.setup import Enroll, Revoke
from coordinator.server.console import history
from coordinator.server.console.context import Page, Pager, Question, RequestContext
from coordinator.server.console.history import tallies
from coordinator.server.console.pages.requests import tried
from coordinator.status import removals, reports
from coordinator.wording import abridged
from protocol.errors import InvalidInput

_MOST_AT_ONCE = 50
_REQUESTS_SHOWN = 5
_WHAT_STAYS = "What it taught stays in the model until you remove it, or train from scratch."


def index(context: RequestContext) -> Response:
    overview, query = context.overview, context.query
    wanted, group = query.get("name", "").strip().lower(), query.get("group", "")
    chosen = asked if (asked := query.get("show", "")) in overview.filtered else "all"
    found = overview.filtered[chosen]
    if wanted or group:
        found = [s for s in found if wanted in s.name and group in ("", s.device.group)]
    return context.show(
        "sites.html",
        pager=Pager.of(found, query),
        filtered=overview.filtered,
        chosen=chosen,
        groups=overview.groups,
        takes_passwords=_takes_passwords(context),
    )


def show(context: RequestContext) -> Response:
    store, member = context.store, context.store.member(context.named["name"])
    overview = (
        context.overview if member.name in context.overview.sites else context.cache.refresh()
    )
    judged = history.of_site(store, member.name, list(overview.models.values()))
    latest = map(store.requests.get, member.requests[: -_REQUESTS_SHOWN - 1 : -1])
    return context.show(
        "site.html",
        site=overview.sites[member.name],
        fleet=overview.fleet,
        orders=store.policies.orders_for(member),
        alerts=tallies(reports.alerts(store, member.name)),
        judged=judged,
        charts={figure: history.chart(judged, figure) for figure in ("detected", "false_alarms")},
        requests=[reports.request(store, each, with_sites=False) for each in latest if each],
    )


def enrol(context: RequestContext) -> Response:
    if not 1 <= len(names := context.words("names")) <= _MOST_AT_ONCE:
        raise InvalidInput(f"give 1 to {_MOST_AT_ONCE} names; `rescind enroll` takes more")
    invited = [m.name for m in map(context.store.members.get, names) if m and m.state == "invited"]
    if not invited or context.has_typed(word := invited[0]):
        return _tickets(context, names)
    effects = [f"There is a ticket already for {abridged(invited)}. It will stop working."]
    question = Question("Make new tickets?", effects, word, "Enrol", "/sites")
    return context.ask(question, "reissue.html", takes_passwords=_takes_passwords(context))


def regroup(context: RequestContext) -> Response:
    context.run(Group([name := context.named["name"]], group := context.text("group")))
    return context.go(
        f"/sites/{name}", f"{name} is in {f'group {group.lower()}' if group else 'no group'}."
    )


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
    if question := _ask_about_held(context, "Pause"):
        return question
    name, before = context.named["name"], str(context.store.release.entry.version)
    version = context.run(Pause([name])).version
    effect = "What it taught stays in" if version == before else "What it taught is left out of"
    return context.go(f"/sites/{name}", f"Paused {name}. {effect} model {version}.")


def resume(context: RequestContext) -> Response:
    if question := _ask_about_held(context, "Resume"):
        return question
    version = context.run(Resume([name := context.named["name"]])).version
    return context.go(f"/sites/{name}", f"Resumed {name}. Model {version} is in service.")


def revoke(context: RequestContext) -> Response:
    member = context.store.member(context.named["name"])
    if context.has_typed(name := member.name):
        context.run(Revoke([name]))
        return context.go(f"/sites/{name}", f"Revoked {name}.")
    effects = [
        f"{name} is shut out at once, and gets no more models and no order to wipe.",
        "It stays paused." if member.paused else _WHAT_STAYS,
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
    effects = [*removals.consequences(request), *removals.terms(request)]
    question = Question(f"Remove {name}?", effects, name, "Remove", f"/sites/{name}")
    return context.ask(question, "tried.html", **tried(context, Trial([name])))


def _ask_about_held(context: RequestContext, action: str) -> Response | None:
    """Only where a pause releases a model."""
    member, family = context.store.member(context.named["name"]), family_of(context.store.network)
    is_release = family.removes_at_once and member.paused == (action == "Resume")
    return context.ask_about_held(action, context.home) if is_release else None


def _takes_passwords(context: RequestContext) -> bool:
    return bool(context.store.credentials.access.username)


def _tickets(context: RequestContext, names: list[str], *, replace: bool = False) -> Response:
    """They are in the page itself, since none is stored."""
    user, password = context.text("user"), context.form.get("password", "")
    tickets = context.run(Enroll(names, replace, user, password, context.text("group")))
    encoded = {name: b64encode(ticket).decode() for name, ticket in tickets.items()}
    return context.show("tickets.html", tickets=encoded)


PAGES = [
    Page("GET /sites", index, for_groups=True),
    Page("POST /sites/enrol", enrol, index),
    Page("GET /sites/{name}", show, for_groups=True),
    Page("POST /sites/{name}/group", regroup, show),
    Page("POST /sites/{name}/pause", pause, show, for_groups=True),
    Page("POST /sites/{name}/resume", resume, show, for_groups=True),
    Page("POST /sites/{name}/ticket", new_ticket, show),
    Page("POST /sites/{name}/revoke", revoke, show, for_groups=True),
    Page("POST /sites/{name}/remove", remove, show, is_slow=True, for_groups=True),
]
