"""Ship a committed removal to the devices, and sign its receipts."""

import logging

import msgspec

from coordinator.comms.roster import is_behind
from coordinator.learning.context import Context
from coordinator.state.records import Request, now
from coordinator.state.store import Store
from protocol import dsse, receipt
from protocol.log import ReceiptIssued
from protocol.statement import Cost

log = logging.getLogger("rescind.requests")


def conclude(context: Context, requests: list[Request]) -> None:
    store, fleet = context.store, context.fleet
    started, moved = fleet.now(), fleet.channel.bytes_moved
    store.write_files()
    store.database.scrub()
    fleet.channel.forget_transfers()
    if not all(request.demand.of_devices for request in requests):
        context.shadows.clear()

    fleet.announce(wait=all(_waits_for_devices(store, request) for request in requests))
    unconfirmed = [m.pseudonym for m in store.members.values() if m.keys and is_behind(store, m)]

    with store.database.transaction():
        for request in requests:
            _issue(
                store,
                request.number,
                unconfirmed,
                fleet.now() - started,
                fleet.channel.bytes_moved - moved,
            )
    store.write_files()
    subjects = {name for r in requests if r.demand.of_devices for name in r.subjects}
    fleet.roster.call([name for name in fleet.reachable() if name in subjects])


def _waits_for_devices(store: Store, request: Request) -> bool:
    """Not for an urgent removal, nor for one in which the wait would be most of the time."""
    instant = store.config.exact and request.demand.scope == "device" and not request.withdrawal
    return not (request.demand.compromised or instant)


def _issue(store: Store, number: int, unconfirmed: list[str], seconds: float, moved: int) -> None:
    with store.requests.edit(number) as request:
        if request.removal is None:
            raise ValueError(f"request {number} has no committed model")
        spent = request.removal.cost
        cost = Cost(round(spent.seconds + seconds, 3), spent.bytes + moved, spent.device_steps)
        removal = msgspec.structs.replace(
            request.removal, cost=cost, unconfirmed=unconfirmed, issued=now()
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
