"""Deletion requests: file one with its preview, watch it, and take its proof."""

from functools import partial

from starlette.responses import Response

from coordinator.models import family_of
from coordinator.operations.incidents import Trial
from coordinator.operations.removal import (
    Certificate,
    Close,
    Erase,
    Export,
    ExportAudit,
    Forget,
    Retry,
)
from coordinator.server.console import history
from coordinator.server.console.context import PAGE_SIZE, Page, Pager, Question, RequestContext
from coordinator.status import removals, reports
from coordinator.wording import abridged
from protocol.errors import RescindError
from protocol.origins import LOCAL, Calendar
from protocol.receipts.selector import Found, in_words


def index(context: RequestContext) -> Response:
    store = context.store
    latest = partial(history.latest_requests, store)
    pager = Pager.fetching(latest, len(store.requests), context.query)
    return context.show(
        "requests.html",
        pager=pager,
        fleet=context.overview.fleet,
        zone=LOCAL.zone_name,
        is_quick=_trials_are_quick(context),
    )


def show(context: RequestContext) -> Response:
    store = context.store
    request = reports.request(store, store.request(context.named["request"]), with_sites=False)
    version = str(request.removal.after.version) if request.removal else ""
    scores, count = partial(history.some_sites, store, version), history.count_sites(store, version)
    return context.show(
        "request.html",
        request=request,
        sites=Pager.fetching(scores, count, context.query),
        models=context.overview.models,
        can_audit=bool(store.release.entry.solve),
    )


def erase(context: RequestContext) -> Response:
    addresses, devices = context.words("addresses"), context.words("devices")
    since, until, zone = (context.text(name) or None for name in ("since", "until", "time_zone"))
    word = addresses[0] if addresses else "erase"
    erasure = Erase(
        addresses, since, until, devices, context.flag("keep_out"), zone,
        reference=context.text("reference"), due=context.text("due") or None,
        dry_run=not context.has_typed(word),
    )  # fmt: skip
    request = context.run(erasure)
    if context.has_typed(word):
        return context.go(f"/requests/{request.number}")
    selected = in_words(addresses, since, until, Calendar.of(zone))
    where = abridged(request.sites_named) or "every site"
    effects = [
        f"The flows {selected} will be deleted at {where}, and leave "
        f"the model ({', then '.join(request.plan)})."
    ]
    if erasure.keep_out:
        effects.append("Their future flows will be refused too.")
    effects += removals.terms(request)
    # Those that could not be asked come first.
    searches = sorted(request.searches, key=lambda s: (bool(s.found), -(s.found or Found()).flows))
    return context.ask(
        Question("Erase these flows?", effects, word, "Erase", "/requests"),
        "erasure.html",
        searches=searches[:PAGE_SIZE],
        others=len(searches[PAGE_SIZE:]),
        total=sum((site.found for site in searches if site.found), Found()),
        unasked=sum(site.found is None for site in searches),
        **tried(context, Trial(devices, None, addresses, since, until, zone)),
    )


def forget_class(context: RequestContext) -> Response:
    label, case, due = map(context.text, ("label", "case", "by"))
    is_preview = not context.has_typed(label)
    request = context.run(Forget(label=label, reference=case, due=due or None, dry_run=is_preview))
    if context.has_typed(label):
        return context.go(f"/requests/{request.number}")
    effects = [*removals.consequences(request), *removals.terms(request)]
    question = Question(f"Forget the class {label}?", effects, label, "Forget", "/requests")
    return context.ask(question, "tried.html", **tried(context, Trial(label=label)))


def close(context: RequestContext) -> Response:
    store, number, word = context.store, context.named["request"], "gone"
    if context.has_typed(word):
        context.run(Close(number))
        return context.go(f"/requests/{number}")
    away = reports.request(store, store.request(number), with_sites=False).outstanding
    effects = [
        f"These will be revoked, and all that they taught will leave the model: {abridged(away)}.",
        "The final certificate will say that they never searched, and are gone for good.",
    ]
    back = f"/requests/{number}"
    return context.ask(Question(f"Close request {number}?", effects, word, "Close it", back))


def retry(context: RequestContext) -> Response:
    method = "retrain" if context.flag("exactly") else "auto"
    request = context.run(Retry(context.store.request(context.named["request"]).number, method))
    return context.go(f"/requests/{request.number}")


def certificate(context: RequestContext) -> Response:
    return context.download(Certificate(context.named["request"]))


def bundle(context: RequestContext) -> Response:
    return context.download(Export(context.named["request"], "model" in context.query))


def audit(context: RequestContext) -> Response:
    return context.download(ExportAudit(context.named["request"]))


def tried(context: RequestContext, trial: Trial) -> dict[str, object]:
    """What each site would lose. A network's trial takes minutes, so that has to be asked for."""
    if context.token.groups:
        return {"tried": None, "untried": ""}
    if not (_trials_are_quick(context) or context.flag("trial")):
        return {"tried": None, "untried": "It was not tried, since that may take minutes."}
    try:
        return {"tried": context.run(trial), "untried": "No site was there to judge a trial."}
    except RescindError as error:
        return {"tried": None, "untried": f"It could not be tried: {error}"}


def _trials_are_quick(context: RequestContext) -> bool:
    return family_of(context.store.network).removes_at_once


PAGES = [
    Page("GET /requests", index, for_groups=True),
    Page("POST /requests/erase", erase, index, is_slow=True, for_groups=True),
    Page("POST /requests/class", forget_class, index, is_slow=True),
    Page("GET /requests/{request:id}", show, for_groups=True),
    Page("POST /requests/{request:id}/retry", retry, show, for_groups=True),
    Page("POST /requests/{request:id}/close", close, show, for_groups=True),
    Page("POST /requests/{request:id}/audit", audit, show, is_slow=True),
    Page("GET /requests/{request:id}/certificate", certificate, is_slow=True, for_groups=True),
    Page("GET /requests/{request:id}/bundle", bundle, is_slow=True, for_groups=True),
]
