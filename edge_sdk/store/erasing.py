"""Delete some copies of rows, by where and when they were seen. Their twins stay."""

from collections.abc import Iterator

from msgspec.structs import replace

from edge_sdk.common.storage.bars import Bar, Bars
from edge_sdk.store.arrivals import ADDED_BEFORE, DAY
from edge_sdk.store.folder import DeviceStore, Erasure
from edge_sdk.store.journal import Journal, with_journal
from protocol.origins import Clock, Place, microseconds
from protocol.receipts.selector import Found, Selector


def search(store: DeviceStore, selector: Selector, clock: Clock) -> Found:
    remembered = _remembered(store, selector, clock)
    with store.database.transaction():
        found = store.rows.places.count(selector, clock, among=store.rows.total())
        for placed in store.rows.places.matching(selector, clock) if remembered else ():
            remembered.pop(placed.place, None)
    return replace(found, remembered=sum(map(len, remembered.values())))


def erase(store: DeviceStore, selector: Selector, clock: Clock, withdrawal: str = "") -> Found:
    """At once, and for good: the flows cannot be added again. The disk is yet to be scrubbed."""
    with store.database.deleting(), store.change():
        found, latest = search(store, selector, clock), 0
        for placed in store.rows.places.matching(selector, clock) if found.flows else ():
            store.rows.delete_copies(placed.row, placed.label, placed.copies, placed.since)
            store.rows.places.delete(placed)
            latest = max(latest, placed.time if clock.believes(placed.time) else 0)
        store.erasures[selector.id] = Erasure(selector, found, latest, withdrawal)
    return found


def erase_undated(store: DeviceStore, selector: Selector, clock: Clock) -> int:
    """Flows without a valid time age from the day on which their row was first stored."""
    places, flows = store.rows.places, 0
    for digest, label, copies in _added_before(store, selector):
        placed = [each for each in places.of(digest) if each.label == label]
        if undated := copies - sum(each.copies for each in placed if clock.believes(each.time)):
            for each in placed:
                if not clock.believes(each.time):
                    places.delete(each)
            store.rows.delete_copies(digest, label, undated)
            flows += undated
    return flows


def withdraw_flow(store: DeviceStore, withdrawal: str, digest: bytes, place: Place) -> int:
    """How many copies were at this place, or at none that is known.

    A row that loses all its copies waits in quarantine, so that it can help with its removal.
    """
    rows, execute = store.rows, store.database.execute
    held = execute("SELECT label, copies FROM rows WHERE digest = ? AND withdrawal = ''", digest)
    alike, flows = rows.places.of(digest, like=place), 0
    for label, copies in held:
        leaving = [each for each in alike if each.label == label]
        staying = rows.places.copies(digest, label) - sum(each.copies for each in leaving)
        for each in leaving:
            rows.note_withdrawn(withdrawal, digest, each.place)
        if staying:
            rows.delete_copies(digest, label, copies - rows.places.copies(digest, label))
            for each in leaving:
                rows.delete_copies(digest, label, each.copies, each.since)
                rows.places.delete(each)
        else:
            query = "UPDATE rows SET withdrawal = ? WHERE digest = ? AND label = ?"
            execute(query, withdrawal, digest, label)
        flows += copies - staying
    if flows:
        rows.note_withdrawn(withdrawal, digest, place)
    return flows


def _remembered(store: DeviceStore, selector: Selector, clock: Clock) -> dict[Place, set[str]]:
    """The ids of the matching flows that detection keeps for `label`."""
    bars = Bars([Bar(selector, selector.cutoff + clock.ahead)], clock)
    found: dict[Place, set[str]] = {}

    def gather(journal: Journal) -> None:
        for name, place in journal.placed():
            if bars.refuse(*place):
                found.setdefault(place, set()).add(name)

    with_journal(store.folder, gather)
    return found


def _added_before(store: DeviceStore, selector: Selector) -> Iterator[tuple[bytes, int, int]]:
    day, last = microseconds(selector.until or selector.asked) // 10**6 // DAY, (b"", 0)
    while page := store.database.execute(
        "SELECT digest, label, copies FROM rows WHERE (digest, label) > (?, ?) "
        f"AND {ADDED_BEFORE} AND withdrawal = '' LIMIT 4096",
        *(*last, day),
    ):
        yield from page
        last = page[-1][:2]
