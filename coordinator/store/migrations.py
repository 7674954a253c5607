"""The steps from each earlier format of a fleet's folder to the next."""

import copy

from msgspec import msgpack
from msgspec.structs import replace

from coordinator.store import alerts, queries, scores
from coordinator.store.records import Installation, Member, Request, deadline, installations_key
from edge_sdk.common.storage import flow_origins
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


def _give_requests_stages(database: Database) -> None:
    """Format 3 ended an erasure at its first receipt, and did not keep the method asked for."""
    requests = Records(database, "requests", Request).values()
    names = {m.pseudonym: m.name for m in Records(database, "members", Member).values()}
    exact = [r for r in requests if r.removal and r.removal.strength == "exact"]
    incomplete = set()
    for stored in requests:
        request = copy.copy(stored)
        removal, tried = request.removal, [attempt.method for attempt in request.attempts]
        if not removal and {*tried, *request.plan} == {"retrain"}:
            request.method = "retrain"
        if removal and removal.strength != "exact":
            request.followed_by = next((r.number for r in exact if _follows(r, request)), 0)
        if erased := request.erased:
            request.awaited = [names[each] for each in erased.outstanding if each in names]
            request.were_shown = not removal or removal.forgetting_shown
            if request.awaits_search:
                request.erased = replace(erased, deadline=deadline(request.due))
            if request.receipt and erased.outstanding:
                request.state = "awaiting"
        if removal and request.state == "deployed" and not removal.is_complete:
            incomplete.add(request.number)
        if request != stored:
            database.execute(
                "UPDATE requests SET unfinished = ?, record = ? WHERE key = ?",
                *(request.state != "deployed", msgpack.encode(request), request.number),
            )
    Records(database, "meta", set[int])["incomplete"] = incomplete


def _follows(later: Request, earlier: Request) -> bool:
    one, other = (
        (a.scope, a.subjects, a.selector, a.consent) for a in (later.asked, earlier.asked)
    )
    return later.number > earlier.number and one == other


MIGRATIONS: dict[int, list[Migration]] = {
    1: [scores.SCHEMA],
    2: [queries.SCHEMA, flow_origins.SCHEMA, alerts.SCHEMA],
    3: [
        _record_installations,
        _give_requests_stages,
        flow_origins.ADD_SINCE,
        "DELETE FROM meta WHERE key = 'totals'",  # they are added up again
    ],
}
