"""Deletion requests: file one with its preview, watch it, and take its proof."""

from functools import partial

from starlette.responses import Response

from coordinator import reports
from coordinator.console import history
from coordinator.console.paging import PAGE_SIZE, Pager
from coordinator.console.visit import Question, Visit
from coordinator.http.routes import download
from coordinator.models import family_of
from coordinator.web import wording
from coordinator.wording import abridged
from protocol.errors import RescindError
from protocol.origins import LOCAL, Calendar
from protocol.receipts.selector import Found, in_words


def index(visit: Visit) -> Response:
    store = visit.store
    latest = partial(history.latest_requests, store)
    pager = Pager.fetching(latest, len(store.requests), visit.query)
    return visit.show(
        "requests.html",
        pager=pager,
        fleet=visit.overview.fleet,
        zone=LOCAL.zone_name,
        is_quick=family_of(store.network).removes_at_once,
    )


def show(visit: Visit) -> Response:
    store = visit.store
    request = reports.request(store, store.request(visit.named["request"]), with_sites=False)
    version = str(request.removal.after.version) if request.removal else ""
    scores, count = partial(history.some_sites, store, version), history.count_sites(store, version)
    return visit.show(
        "request.html",
        request=request,
        sites=Pager.fetching(scores, count, visit.query),
        models=visit.overview.models,
    )


def erase(visit: Visit) -> Response:
    addresses, devices = visit.words("addresses"), visit.words("devices")
    since, until, zone = (visit.text(name) or None for name in ("since", "until", "time_zone"))
    chosen = {
        "addresses": addresses,
        "devices": devices,
        "since": since,
        "until": until,
        "time_zone": zone,
    }
    word = addresses[0] if addresses else "erase"
    request = visit.perform(
        "erase",
        **chosen,
        keep_out=visit.flag("keep_out"),
        reference=visit.text("reference"),
        due=visit.text("due") or None,
        dry_run=not visit.has_typed(word),
    )
    if visit.has_typed(word):
        return visit.go(f"/requests/{request.number}")
    selected = in_words(addresses, since, until, Calendar.of(zone))
    effects = [
        f"The flows {selected} will be deleted at {', '.join(devices) or 'every site'}, and leave "
        f"the model ({', then '.join(request.plan)}).",
        *["Their future flows will be refused too."] * visit.flag("keep_out"),
        *wording.terms(request),
    ]
    # Those that could not be asked come first.
    searches = sorted(request.searches, key=lambda s: (bool(s.found), -(s.found or Found()).flows))
    return visit.ask(
        Question("Erase these flows?", effects, word, "Erase", "/requests"),
        "erasure.html",
        searches=searches[:PAGE_SIZE],
        others=len(searches[PAGE_SIZE:]),
        total=sum((site.found for site in searches if site.found), Found()),
        unasked=sum(site.found is None for site in searches),
        **_tried(visit, **chosen),
    )


def forget_class(visit: Visit) -> Response:
    label, case, due = map(visit.text, ("label", "case", "by"))
    request = visit.perform(
        "forget", label=label, reference=case, due=due or None, dry_run=not visit.has_typed(label)
    )
    if visit.has_typed(label):
        return visit.go(f"/requests/{request.number}")
    effects = [*wording.consequences(request), *wording.terms(request)]
    question = Question(f"Forget the class {label}?", effects, label, "Forget", "/requests")
    return visit.ask(question, "tried.html", **_tried(visit, label=label))


def close(visit: Visit) -> Response:
    store, number, word = visit.store, visit.named["request"], "gone"
    if visit.has_typed(word):
        visit.perform("close_request", request=number)
        return visit.go(f"/requests/{number}")
    away = reports.request(store, store.request(number), with_sites=False).outstanding
    effects = [
        f"These will be revoked, and all that they taught will leave the model: {abridged(away)}.",
        "The final certificate will say that they never searched, and are gone for good.",
    ]
    back = f"/requests/{number}"
    return visit.ask(Question(f"Close request {number}?", effects, word, "Close it", back))


def retry(visit: Visit) -> Response:
    method = "retrain" if visit.flag("exactly") else "auto"
    request = visit.perform("retry", request=visit.named["request"], method=method)
    return visit.go(f"/requests/{request.number}")


def certificate(visit: Visit) -> Response:
    page = visit.perform("certificate", request=(number := visit.named["request"]))
    return download(page, f"certificate-{number}.html", "text/html")


def bundle(visit: Visit) -> Response:
    number = visit.named["request"]
    packed = visit.perform("export", request=number, with_model="model" in visit.query)
    return download(packed, f"request-{number}.zip", "application/zip")


def _tried(visit: Visit, **what: object) -> dict[str, object]:
    """What each site would lose. A network's trial takes minutes, so that has to be asked for."""
    if not (family_of(visit.store.network).removes_at_once or visit.flag("trial")):
        return {"tried": [], "untried": "Go back and tick the trial to see what each site loses."}
    try:
        sites = visit.perform("trial", **what).sites
    except RescindError as error:
        return {"tried": [], "untried": f"It could not be tried: {error}"}
    return {"tried": sites[:PAGE_SIZE], "untried": "No site was there to judge a trial."}
