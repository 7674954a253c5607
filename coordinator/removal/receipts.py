"""Ship a committed removal to the devices, and sign its receipts."""

import logging

import msgspec

from coordinator.comms.roster import keys_of
from coordinator.learning.context import Context
from coordinator.state.records import Request, now
from coordinator.state.store import Store
from coordinator.state.wipes import Wipes
from protocol import dsse, receipt
from protocol.log import ReceiptIssued
from protocol.statement import Cost, Removal

log = logging.getLogger("rescind.requests")


def conclude(context: Context, requests: list[Request]) -> None:
    store, fleet = context.store, context.fleet
    started, moved = fleet.now(), fleet.channel.bytes_moved
    store.write_files()
    store.database.scrub()
    fleet.channel.forget_transfers()
    if not all(request.demand.of_devices for request in requests):
        context.shadows.clear()

    subjects = sorted({name for r in requests if r.demand.of_devices for name in r.subjects})
    _order_wipes(context, subjects, wait=all(_waits_for_devices(store, r) for r in requests))
    seconds, moved = fleet.now() - started, fleet.channel.bytes_moved - moved

    with store.database.transaction():
        unconfirmed = Wipes(store).unconfirmed([_committed(request) for request in requests])
        for request, devices in zip(requests, unconfirmed, strict=True):
            _issue(store, request.number, devices, seconds, moved)
    store.write_files()
    fleet.roster.call([name for name in subjects if keys_of(store, name)])


def _order_wipes(context: Context, subjects: list[str], *, wait: bool) -> None:
    """A subject is also waited for if it has yet to answer the news of its last receipt."""
    fleet, roster = context.fleet, context.fleet.roster
    called = [
        name
        for name in subjects
        if name in roster.online and name not in roster.current and keys_of(context.store, name)
    ]
    fleet.announce(wait=wait)
    if wait:
        fleet.await_current(called)


def _committed(request: Request) -> Removal:
    if request.removal is None:
        raise ValueError(f"request {request.number} has no committed model")
    return request.removal


def _waits_for_devices(store: Store, request: Request) -> bool:
    """Not for an urgent removal, nor for one in which the wait would be most of the time."""
    instant = store.config.exact and request.demand.scope == "device" and not request.withdrawal
    return not (request.demand.compromised or instant)


def _issue(store: Store, number: int, unconfirmed: list[str], seconds: float, moved: int) -> None:
    with store.requests.edit(number) as request:
        spent = _committed(request).cost
        cost = Cost(round(spent.seconds + seconds, 3), spent.bytes + moved, spent.device_steps)
        removal = msgspec.structs.replace(
            _committed(request), cost=cost, unconfirmed=unconfirmed, issued=now()
        )
        signed = dsse.sign(store.identity, receipt.PAYLOAD_TYPE, receipt.statement(removal))
        entries = receipt.entries(removal, signed.payload)
        store.append(next(entry for entry in entries if isinstance(entry, ReceiptIssued)))
        request.serial = store.next_serial()
        issued = receipt.Receipt(
            signed.payload_type, signed.payload, signed.signatures, store.prove(entries)
        )
        request.removal, request.receipt = removal, issued.to_bytes()
        request.move("deployed")
    facts = {"request": number, "method": removal.method, "model": str(removal.after.version)}
    log.info("request %(request)d is met by %(method)s in model %(model)s", facts, extra=facts)
