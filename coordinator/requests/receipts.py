"""State what a removal did, ship its model, sign its receipt, and export that."""

import logging
from pathlib import Path

import msgspec

from coordinator.audit.decision import Decision
from coordinator.fleet.dispatcher import Dispatcher
from coordinator.fleet.roster import keys_of
from coordinator.fleet.wipes import Wipes
from coordinator.models import family_of
from coordinator.requests import erasure
from coordinator.store.folder import Store
from coordinator.store.records import Request, now
from coordinator.unlearning.method import Candidate, Method
from edge_sdk.common.certificate import certificate
from edge_sdk.common.storage.files import new_folder, write_atomically
from edge_sdk.common.storage.layout import MODEL_FILE
from edge_sdk.common.verification import (
    BUNDLED_CERTIFICATE,
    BUNDLED_DESCENT,
    BUNDLED_RECEIPT,
    BUNDLED_WIPES,
)
from protocol.crypto import dsse
from protocol.errors import WrongState
from protocol.receipts import receipt
from protocol.receipts.log import ModelReleased, ReceiptIssued
from protocol.receipts.statement import Cost, Removal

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
    if (erased := request.erased) and method.policy.strength == "exact":
        traces = erasure.with_traces(store, request.asked.subjects)
        erased = msgspec.structs.replace(erased, earlier_traces=bool(traces))
    return Removal(
        fleet=store.config.fleet.id,
        request=request.asked,
        method=method.name,
        strength=method.policy.strength,
        settings=candidate.settings,
        before=models[0],
        after=models[1],
        forgetting_shown=decision.forgetting_shown,
        checks=decision.checks,
        canaries=decision.canaries,
        commitments=candidate.draft.commitments,
        escalations=request.attempts,
        masked=request.subjects if request.asked.scope == "class" else [],
        notes=[*(erasure.notes(erased) if erased else []), *candidate.notes, *decision.notes],
        cost=cost,
        unconfirmed=[],
        issued=now(),
        steering=candidate.steering.get(request.number),
        diagnostics=candidate.diagnostics,
        erased=erased,
    )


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
    dispatcher.roster.call(_subjects(store, requests))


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
        removal = msgspec.structs.replace(
            _committed(request), cost=cost, unconfirmed=unconfirmed, issued=now()
        )
        signed = dsse.sign(store.identity, receipt.PAYLOAD_TYPE, receipt.statement(removal))
        entries = receipt.entries(removal, signed.payload)
        store.append(next(entry for entry in entries if isinstance(entry, ReceiptIssued)))
        request.serial = max(store.next_serial(), _highest_serial(store, request) + 1)
        issued = receipt.Receipt(
            signed.payload_type, signed.payload, signed.signatures, store.prove(entries)
        )
        request.removal, request.receipt = removal, issued.to_bytes()
        request.move("deployed")
    facts = {"request": number, "method": removal.method, "model": str(removal.after.version)}
    log.info("request %(request)d is met by %(method)s in model %(model)s", facts, extra=facts)


def _highest_serial(store: Store, request: Request) -> int:
    """That its devices hold or await. After a restore, the clock alone may not have passed it."""
    members = [store.members[name] for name in _subjects(store, [request])]
    awaited = (store.requests[number].serial for member in members for number in member.requests)
    return min(max([0, *awaited, *(member.receipt_serial for member in members)]), _MOST_SERIAL - 1)


def export(store: Store, number: int, folder: Path) -> None:
    """Bundle a receipt with today's model, and the proof that it descends from the cleaned one."""
    with store.database.transaction():  # the model and the log of one moment
        request, line = store.request(number), [r.entry for r in store.releases.values()]
        if not request.receipt or request.removal is None:
            raise WrongState(f"request {number} is {request.state}, and has no receipt yet")
        if request.removal.after not in line:
            again = [r.number for r in store.requests.values() if r.repeats == number]
            raise WrongState(
                f"this fleet was restored from before request {number}; "
                + (f"export request {again[-1]}, which repeats it" if again else "use its receipt")
            )
        files = {
            BUNDLED_RECEIPT: request.receipt,
            BUNDLED_CERTIFICATE: certificate(request.removal).encode(),
            MODEL_FILE: store.model.to_bytes(),
            BUNDLED_DESCENT: msgspec.json.encode(
                store.prove(line[line.index(request.removal.after) :])
            ),
            BUNDLED_WIPES: Wipes(store).confirmations(request.removal).sign(store.identity),
        }
    with new_folder(folder) as staging:
        for name, content in files.items():
            write_atomically(staging / name, content)
