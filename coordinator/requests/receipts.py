"""State what a removal did, ship its model, and sign its receipt."""

import logging
import operator

from msgspec.structs import astuple, replace

from coordinator.audit.decision import Decision
from coordinator.fleet.dispatcher import Dispatcher
from coordinator.fleet.roster import keys_of
from coordinator.fleet.wipes import Wipes
from coordinator.models import family_of
from coordinator.requests import erasure, purge
from coordinator.store.folder import Store
from coordinator.store.records import Request, now
from coordinator.unlearning.discard import DISCARD
from coordinator.unlearning.method import Candidate, Method
from protocol.crypto import dsse
from protocol.crypto.keys import sha256
from protocol.model.manifest import Version
from protocol.receipts import receipt
from protocol.receipts.log import ModelReleased, ReceiptIssued
from protocol.receipts.statement import Cost, Erased, Removal, sum_up

_MOST_SERIAL = 2**40  # that a hello can carry

log = logging.getLogger("rescind.requests")


def statement(
    store: Store,
    request: Request,
    method: Method,
    candidate: Candidate,
    decision: Decision,
    models: tuple[ModelReleased, ModelReleased],
    cost: Cost,
) -> Removal:
    """As it stands at the commit. `sign` adds the shipping, and who has yet to confirm it."""
    removal = Removal(
        fleet=store.config.fleet.id,
        request=request.asked,
        method=method.name,
        strength=method.policy.strength,
        settings=candidate.settings,
        before=models[0],
        after=models[1],
        forgetting_shown=is_shown(request, method, decision),
        checks=decision.checks,
        canaries=decision.canaries,
        commitments=candidate.draft.commitments,
        escalations=request.attempts,
        masked=request.subjects if request.asked.scope == "class" else [],
        notes=[*candidate.notes, *decision.notes],
        cost=cost,
        unconfirmed=[],
        issued=now(),
        steering=candidate.steering.get(request.number),
        diagnostics=candidate.diagnostics,
        model_file=sha256(store.model.to_bytes()).hex(),
    )
    if purge.rebuilds_later(store, request):
        note = "The coordinator's file may keep scraps of its counts until it is next idle."
        removal = replace(removal, notes=[*removal.notes, note])
    return _of_erasure(store, request, removal, request.erased) if request.erased else removal


def is_shown(request: Request, method: Method, decision: Decision) -> bool:
    """By the audits of all stages so far. An exact removal leaves nothing of the earlier ones."""
    supersedes = method.policy.strength == "exact" and method.name != DISCARD.name
    return decision.forgetting_shown and (supersedes or request.were_shown)


def _of_erasure(store: Store, request: Request, stage: Removal, erased: Erased) -> Removal:
    """The stage in hand, summed up with those before it."""
    has_traces = erased.earlier_traces and bool(erasure.traces(store, request))
    clean_from = stage.after.version if request.sources else Version(0, 0)
    if earlier := request.previous and request.previous.removal:
        if stage.method == DISCARD.name:  # all the work was done before
            same = ("method", "strength", "settings", "checks", "commitments", "escalations")
            stage = replace(stage, notes=[], **{name: getattr(earlier, name) for name in same})
        tests = [replace(t, model=t.model or earlier.after.digest) for t in earlier.canaries]
        cost = Cost(*map(operator.add, astuple(earlier.cost), astuple(stage.cost)))
        stage = replace(stage, canaries=tests + stage.canaries, cost=cost, stage=earlier.stage + 1)
        clean_from = max(clean_from, earlier.first_clean_model)
    erased = replace(erased, earlier_traces=has_traces, clean_from=clean_from)
    removal = replace(stage, erased=erased, notes=[*erasure.notes(erased), *stage.notes])
    return replace(removal, forgetting_shown=removal.is_shown)


def ship(store: Store, dispatcher: Dispatcher, requests: list[Request]) -> None:
    """A subject is also waited for if it has yet to answer the news of its last receipt."""
    roster, wait = dispatcher.roster, all(_waits_for_devices(store, r) for r in requests)
    called = [
        n for n in _subjects(store, requests) if n in roster.online and n not in roster.current
    ]
    dispatcher.announce(wait=wait)
    if wait:
        dispatcher.await_current(called)


def sign(store: Store, dispatcher: Dispatcher, requests: list[Request], shipping: Cost) -> None:
    with store.database.transaction():
        unconfirmed = Wipes(store).unconfirmed([_committed(request) for request in requests])
        for request, devices in zip(requests, unconfirmed, strict=True):
            _issue(store, request.number, devices, shipping)
    store.write_files()
    dispatcher.roster.call(_subjects(store, [store.requests[each.number] for each in requests]))


def _subjects(store: Store, requests: list[Request]) -> list[str]:
    """Those that can still be spoken to."""
    names = {name for request in requests if request.asked.of_devices for name in request.subjects}
    return sorted(name for name in names if keys_of(store, name))


def _committed(request: Request) -> Removal:
    if request.removal is None:
        raise ValueError(f"request {request.number} has no committed model")
    return request.removal


def _waits_for_devices(store: Store, request: Request) -> bool:
    """Not for an urgent removal, nor for one in which the wait would be most of the time."""
    by_operator = request.asked.scope == "device" and not request.withdrawal
    instant = by_operator and family_of(store.network).removes_at_once
    return not (request.asked.compromised or instant)


def _issue(store: Store, number: int, unconfirmed: list[str], shipping: Cost) -> None:
    with store.requests.edit(number) as request:
        spent = _committed(request).cost
        seconds = round(spent.seconds + shipping.seconds, 3)
        cost = Cost(seconds, spent.bytes + shipping.bytes, spent.device_steps)
        removal = replace(_committed(request), cost=cost, unconfirmed=unconfirmed, issued=now())
        signed = dsse.sign(store.identity, receipt.PAYLOAD_TYPE, receipt.statement(removal))
        entries = receipt.entries(removal, signed.content)
        store.log.append(next(entry for entry in entries if isinstance(entry, ReceiptIssued)))
        if request.asked.order:  # those of earlier stages get this receipt too
            affected = set(removal.affected)
            members = store.members_in_brief.values()
            request.subjects = [member.name for member in members if member.pseudonym in affected]
        request.serial = max(store.next_serial(), _highest_serial(store, request) + 1)
        issued = receipt.Receipt(
            signed.payload_type, signed.payload, signed.signatures, store.prove(entries)
        )
        request.removal, request.receipt = removal, issued.to_bytes()
        request.previous, request.erased = None, removal.erased
        if not removal.is_final:
            request.move("awaiting", "it waits for the sites that have yet to search")
        else:
            request.move("deployed")
            if not removal.is_complete:
                store.incomplete |= {number}
    facts = {"request": number, "method": removal.method, "model": str(removal.after.version)}
    state = "met" if removal.is_complete else sum_up(removal)
    log.info(
        "request %d is %s, by %s in model %s",
        number,
        state,
        removal.method,
        removal.after.version,
        extra=facts,
    )


def _highest_serial(store: Store, request: Request) -> int:
    """That its devices hold or await. After a restore, the clock alone may not have passed it."""
    members = [store.members[name] for name in _subjects(store, [request])]
    awaited = (store.requests[number].serial for member in members for number in member.requests)
    return min(max([0, *awaited, *(member.receipt_serial for member in members)]), _MOST_SERIAL - 1)
