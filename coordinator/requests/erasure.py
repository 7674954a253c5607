"""An erasure's search: order the devices, give them time, and settle whose contribution must go.

From there on it is a removal of rows like any other.
"""

import msgspec
from msgspec.structs import replace

from coordinator.fleet.dispatcher import Dispatcher, Patience
from coordinator.fleet.enrolment import Entropy, issue_canary
from coordinator.fleet.wipes import Wipes
from coordinator.store.folder import Store
from coordinator.store.records import Member, Request, device_of_source, sources_of
from coordinator.training.environment import Environment
from coordinator.unlearning.discard import DISCARD
from coordinator.unlearning.retrain import RETRAIN
from protocol.parsing import unpack
from protocol.receipts.selector import Found, Selector
from protocol.receipts.statement import Erased
from protocol.wire.steps import Search

_PATIENCE = 120.0  # seconds, for a device that has answered, to search and rebuild its store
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
        patience = Patience(lambda _: True, _PATIENCE, for_all=True)
        found |= env.ask(steps, lambda data: unpack(data, _REPLY), 0, patience)
    return found


def search(store: Store, dispatcher: Dispatcher, request: Request, entropy: Entropy) -> None:
    """It gives way to a compromised device's removal, and goes on after that."""
    with store.database.transaction():
        store.add_order(request)
        members, wipes, orders = covered(store, request.asked.subjects), Wipes(store), store.orders
        for member in members:
            member.owes = [order.request for order in wipes.owed(member, orders)]
            store.members[member.name] = member
        with store.requests.edit(request.number) as stored:
            stored.activity = "the devices are searching"
    able = {m.name for m in members if m.owes and not m.revoked}
    if _await_devices(store, dispatcher, able):
        with store.requests.edit(request.number) as stored:
            _settle(store, stored, entropy)


def notes(erased: Erased) -> list[str]:
    """For the receipt."""
    found, away = erased.found, len(erased.outstanding)
    matched = f"{found.flows:,} flow(s) matched, and were deleted."
    blind = f"{found.unsearched:,} flow(s) were NOT SEARCHED, for want of an address or a time."
    absent = f"{away:,} device(s) have yet to search. All that they had taught left instead."
    traces = "Data that left approximately before could not be searched, and may have left traces."
    others = (blind, found.unsearched), (absent, away), (traces, erased.earlier_traces)
    return [matched if found.flows else "No flow matched.", *(text for text, n in others if n)]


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
            max(at_work.values(), default=-_PATIENCE) + _PATIENCE,
        )
        if dispatcher.now() > max(ends):
            break
    return True


def _settle(store: Store, request: Request, entropy: Entropy) -> None:
    asked, erased, wipes = request.asked, request.erased, Wipes(store)
    if asked.order is None or erased is None:
        raise ValueError(f"request {request.number} is no erasure")
    members = covered(store, asked.subjects)
    present = {m.name: each.wipe for m in members for each in wipes.installations(m)[-1:]}
    found = {
        n: w.erasures[asked.order.id] for n, w in present.items() if asked.order.id in w.erasures
    }
    traced = with_traces(store, asked.subjects)
    goes_deep = request.strict or request.plan[0] == RETRAIN.name

    def is_affected(member: Member) -> bool:
        """A disk that it has lost cannot be searched, and may have taught the model."""
        lost_disk = member.reimaged_in == member.canaries[-1].version
        return lost_disk or member.name not in found or found[member.name].flows > 0

    affected = list(filter(is_affected, members))
    request.subjects = [member.name for member in affected]
    request.sources += sources_of(affected)
    if goes_deep and traced:
        request.sources, request.plan = sorted({*request.sources, *traced}), request.plan[-1:]
    elif not request.sources:
        request.plan = [DISCARD.name, request.plan[-1]]
    request.erased = replace(
        erased,
        found=sum(found.values(), erased.own),
        searched=len(found),
        affected=[member.pseudonym for member in affected],
        outstanding=[member.pseudonym for member in affected if member.name not in found],
        earlier_traces=bool(traced),
    )
    request.awaits_search, request.activity = False, ""
    for member in affected:
        member.requests.append(request.number)
        if member.state == "active":
            issue_canary(store, member, entropy)
        store.members[member.name] = member


def with_traces(store: Store, pseudonyms: list[str]) -> set[str]:
    """Sources in the model whose rows are gone, so that nobody can say what they held."""
    held = {member.source for member in store.members.values() if member.canaries}
    owners = {source: device_of_source(source) for source in store.ledger.lineage - held}
    return {s for s, owner in owners.items() if owner and (not pseudonyms or owner in pseudonyms)}
