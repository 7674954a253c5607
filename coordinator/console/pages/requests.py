"""Deletion requests: file one with its preview, watch it, and take its proof."""

from functools import partial

from starlette.responses import Response

from coordinator.console import history
from coordinator.console.paging import PAGE_SIZE, Pager
from coordinator.console.visit import Question, Visit
from coordinator.http.routes import download
from coordinator.web import wording
from protocol.receipts.selector import Found, Selector


def index(visit: Visit) -> Response:
    store = visit.store
    latest = partial(history.latest_requests, store)
    pager = Pager.fetching(latest, len(store.requests), visit.query)
    return visit.show("requests.html", pager=pager, fleet=visit.overview.fleet)


def show(visit: Visit) -> Response:
    store = visit.store
    request = history.request(store, store.request(visit.named["request"]))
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
    since, until = (visit.text(name) or None for name in ("since", "until"))
    word = addresses[0] if addresses else "erase"
    request = visit.perform(
        "erase",
        addresses=addresses,
        since=since,
        until=until,
        devices=devices,
        keep_out=visit.flag("keep_out"),
        reference=visit.text("reference"),
        due=visit.text("due") or None,
        dry_run=not visit.has_typed(word),
    )
    if visit.has_typed(word):
        return visit.go(f"/requests/{request.number}")
    selected = Selector.of(bytes(16), addresses, since, until).describe(addresses)
    effects = [
        f"The flows {selected} will be deleted at {', '.join(devices) or 'every site'}, and leave "
        f"the model ({', then '.join(request.plan)}).",
        *["Their future flows will be refused too."] * visit.flag("keep_out"),
    ]
    # Those that could not be asked come first, since they stand to lose the most.
    searches = sorted(request.searches, key=lambda s: (bool(s.found), -(s.found or Found()).flows))
    return visit.ask(
        Question("Erase these flows?", effects, word, "Erase", "/requests"),
        "erasure.html",
        searches=searches[:PAGE_SIZE],
        others=len(searches[PAGE_SIZE:]),
        total=sum((site.found for site in searches if site.found), Found()),
        unasked=sum(site.found is None for site in searches),
    )


def forget_class(visit: Visit) -> Response:
    label = visit.text("label")
    request = visit.perform(
        "forget", label=label, reference=visit.text("case"), dry_run=not visit.has_typed(label)
    )
    if visit.has_typed(label):
        return visit.go(f"/requests/{request.number}")
    effects = wording.consequences(request)
    return visit.ask(Question(f"Forget the class {label}?", effects, label, "Forget", "/requests"))


def retry(visit: Visit) -> Response:
    method = "retrain" if visit.flag("exactly") else "auto"
    request = visit.perform("retry", request=visit.named["request"], method=method)
    return visit.go(f"/requests/{request.number}")


def certificate(visit: Visit) -> Response:
    page = visit.perform("certificate", request=(number := visit.named["request"]))
    return download(page, f"certificate-{number}.html", "text/html")


def bundle(visit: Visit) -> Response:
    packed = visit.perform("export", request=(number := visit.named["request"]))
    return download(packed, f"request-{number}.zip", "application/zip")
