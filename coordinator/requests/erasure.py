"""An erasure's search: order the devices, give them time, and settle whose contribution must go.

From there on each stage is a removal of rows like any other. A device that is away keeps its part
in the model until it has searched, is given up, or misses the deadline. Then a new stage begins.
"""

from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from coordinator.fleet.dispatcher import Dispatcher, Timeout
from coordinator.fleet.enrolment import Entropy, issue_canary
from coordinator.fleet.wipes import Wipes
from coordinator.models import family_of
from coordinator.store.folder import Store
from coordinator.store.records import (
    Member,
    Request,
    class_source,
    device_of_source,
    now,
    sources_of,
)
from coordinator.training.environment import Environment
from coordinator.unlearning import registry
from coordinator.unlearning.registry import Methods
from coordinator.unlearning.retrain import RETRAIN
from protocol.parsing import unpack
from protocol.receipts.selector import Found, Selector
from protocol.receipts.statement import Erased
from protocol.wire.steps import Search

_TIMEOUT_SECONDS = 120.0  # seconds, for a device that has answered, to search and rebuild its store
_TICK = 0.1
_REPLY = msgspec.msgpack.Decoder(Found)


def covered(store: Store, pseudonyms: list[str]) -> list[Member]:
    """Those that may hold flows. Naming none covers all."""
    holders = (m for m in store.members.values() if m.state in ("active", "leaving"))
    return [member for member in holders if not pseudonyms or member.pseudonym in pseudonyms]


def count_at_sites(env: Environment, selector: Selector, names: list[str]) -> dict[str, Found]:
    env.roll_call(names)
    asked, most = list(filter(env.is_online, names)), env.recipe.devices_per_round
    found: dict[str, Found] = {}
    for start in range(0, len(asked), most):
        steps = dict.fromkeys(asked[start : start + most], Search(selector))
        timeout = Timeout(lambda _: True, _TIMEOUT_SECONDS, for_all=True)
        found |= env.ask(steps, lambda data: unpack(data, _REPLY), 0, timeout)
    return found


def search(store: Store, dispatcher: Dispatcher, request: Request) -> bool:
    """Whether it is time to `settle`. It gives way to a compromised device's removal."""
    with store.database.transaction():
        store.add_order(request)
        members, wipes, orders = covered(store, request.asked.subjects), Wipes(store), store.orders
        for member in members:
            member.owes = [order.request for order in wipes.owed(member, orders)]
            store.members[member.name] = member
        with store.requests.edit(request.number) as stored:
            stored.activity = "the devices are searching"
    return _await_devices(store, dispatcher, {m.name for m in members if m.owes and not m.revoked})


class _Survey(NamedTuple):
    """Of the devices that had not searched at the last stage."""

    found: dict[str, Found]  # by pseudonym
    gone: list[Member]
    away: list[Member]
    forgetful: list[Member]
    affected: list[Member]  # whose part must leave now


def is_ready(store: Store, request: Request) -> bool:
    """For its next stage. A device that comes back and finds nothing needs none of its own."""
    survey = _survey(store, request)
    strangers = len(_erased(request).outstanding) - len(request.awaited)
    return bool(survey.affected) or not (survey.away or strangers)


def settle(store: Store, request: Request, methods: Methods, entropy: Entropy) -> None:
    """Begin a stage, from what the devices have signed for since the last."""
    if request.awaits_sites:
        request.begin_stage()
    survey, erased, family = _survey(store, request), _erased(request), family_of(store.network)
    affected, traced = {member.name: member for member in survey.affected}, traces(store, request)
    if family.removes_at_once:  # what another request is about to take out can as well go now
        owners = set(map(device_of_source, traced))
        affected |= {m.name: m for m in covered(store, []) if m.pseudonym in owners}
    request.subjects = sorted(affected)
    request.sources += sources_of(list(affected.values()))
    if traced and (request.strict or request.method == RETRAIN.name):
        request.sources, request.method = sorted({*request.sources, *traced}), RETRAIN.name
    settled = {*survey.found, *(member.pseudonym for member in survey.gone)}
    away = [member.pseudonym for member in survey.away]
    request.erased = replace(
        erased,
        found=sum(survey.found.values(), erased.found),
        searched=erased.searched + len(survey.found),
        affected=list(dict.fromkeys([*erased.affected, *(m.pseudonym for m in affected.values())])),
        outstanding=sorted({*erased.outstanding, *away} - settled),
        gone=[*erased.gone, *(member.pseudonym for member in survey.gone)],
        forgetful=erased.forgetful + len(survey.forgetful),
        earlier_traces=bool(traced),
    )
    request.awaited = [member.name for member in survey.away]
    request.plan = registry.plan_anew(methods, family, request)
    request.awaits_search, request.activity = False, ""
    for member in affected.values():
        member.requests = sorted({*member.requests, request.number})
        if member.state == "active":
            issue_canary(store, member, entropy)
        store.members[member.name] = member


def outstanding(store: Store, request: Request) -> list[str]:
    """The names of the devices that have yet to search, as it stands now."""
    return [member.name for member in _survey(store, request).away] if request.awaited else []


def traces(store: Store, request: Request) -> set[str]:
    """Sources in the model whose rows are gone, so that nobody can say what they held."""
    lineage, named = store.ledger.lineage, request.asked.subjects
    held = {member.source for member in store.members.values() if member.canaries}
    unheld = lineage.difference(held, request.sources, request.earlier_sources)
    owners = {source: device_of_source(source) for source in unheld}
    suppressed = lineage.intersection(map(class_source, store.model.classes.masked))
    return {
        s for s, owner in owners.items() if owner and (not named or owner in named)
    } | suppressed


def notes(erased: Erased) -> list[str]:
    """For the receipt."""
    found, awaited, gone = erased.found, len(erased.awaited), len(erased.gone)
    dropped = len(erased.outstanding) - awaited
    counted = {
        "flow(s) matched, and were deleted.": found.flows,
        "flow(s) that only detection had kept were deleted.": found.remembered,
        "flow(s) were NOT SEARCHED, for want of an address or a time.": found.unsearched,
        "device(s) have yet to search. What they taught is STILL IN THE MODEL.": awaited,
        "device(s) have yet to search. All that they had taught left instead.": dropped,
        "device(s) are gone for good, and never searched. All that they had taught left.": gone,
        "device(s) had lost rows that they had taught, and those left too.": erased.forgetful,
    }
    told = [] if found.flows or found.remembered else ["No flow matched."]
    told += [f"{count:,} {text}" for text, count in counted.items() if count]
    if erased.earlier_traces:
        told.append(
            "Data that left approximately before could not be searched, and may have left traces."
        )
    return told


def _await_devices(store: Store, dispatcher: Dispatcher, names: set[str]) -> bool:
    """Whoever is silent gets a roll call's time, and whoever has answered gets more."""
    dispatcher.roster.call(sorted(names))
    heard, at_work = dispatcher.now(), dict[str, float]()
    while names:
        if any(request.asked.compromised for request in store.waiting_requests()):
            return False
        if (sender := dispatcher.pump(_TICK)) in names:
            heard = heard if sender in at_work else dispatcher.now()
            at_work.setdefault(sender, heard)
            if not store.members[sender].owes:
                names.remove(sender)
                del at_work[sender]
        ends = (
            heard + store.recipe.roll_call_seconds,
            max(at_work.values(), default=-_TIMEOUT_SECONDS) + _TIMEOUT_SECONDS,
        )
        if dispatcher.now() > max(ends):
            break
    return True


def _survey(store: Store, request: Request) -> _Survey:
    erased, order, wipes = _erased(request), store.order_of(request), Wipes(store)
    members = (
        covered(store, request.asked.subjects)
        if request.awaits_search
        else map(store.member, request.awaited)
    )
    is_late = request.strict or erased.deadline is None or now() >= erased.deadline
    survey, dropped = _Survey({}, [], [], [], []), set(erased.affected)
    for member in members:
        has_part = member.state != "removed" and member.pseudonym not in dropped
        if order and (found := wipes.found(member, order)):
            survey.found[member.pseudonym] = found
            is_forgetful = has_part and member.lost_rows_in == member.canaries[-1].version
            if is_forgetful:
                survey.forgetful.append(member)
            must_go = is_forgetful or found.flows > 0
        elif member.revoked or member.state == "removed":
            survey.gone.append(member)
            must_go = True
        else:
            survey.away.append(member)
            must_go = is_late
        if must_go and has_part:
            survey.affected.append(member)
    return survey


def _erased(request: Request) -> Erased:
    if request.erased is None:
        raise ValueError(f"request {request.number} is no erasure")
    return request.erased
