"""The steps from each earlier format of a fleet's folder to the next."""

from coordinator.store import alerts, errands, scores
from coordinator.store.records import Installation, Member, Request, installations_key
from edge_sdk.common.storage import places
from edge_sdk.common.storage.database import Database, Migration, Records
from protocol.receipts.withdrawal import Wipe


def _record_installations(database: Database) -> None:
    """Format 1 kept no statements, only the model and receipts that a device took after wiping."""
    records = Records(database, "meta", list[Installation])
    requests = Records(database, "requests", Request)
    for member in Records(database, "members", Member).values():
        if (member.keys or member.last_seen) and not records.get(installations_key(member.name)):
            asked = (requests[number] for number in member.requests)
            held = [r for r in asked if r.receipt and r.serial <= member.receipt_serial]
            removed = member.model is None and any(r.asked.scope == "device" for r in held)
            wipe = Wipe(member.model, sorted(r.withdrawal for r in held if r.withdrawal), removed)
            key = member.keys.signing if member.keys else b""
            records[installations_key(member.name)] = [Installation(key, wipe)]


MIGRATIONS: dict[int, list[Migration]] = {
    1: [scores.SCHEMA],
    2: [errands.SCHEMA, places.SCHEMA, alerts.SCHEMA],
    3: [
        _record_installations,
        places.ADD_SINCE,
        "DELETE FROM meta WHERE key = 'totals'",  # they are added up again
    ],
}
