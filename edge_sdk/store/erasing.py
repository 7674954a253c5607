"""Delete some copies of rows, by where and when they were seen. Their copies stay."""

from collections.abc import Iterator

from msgspec.structs import replace

from edge_sdk.common.storage.tombstones import Tombstone, Tombstones
from edge_sdk.store.arrivals import ADDED_BEFORE, DAY
from edge_sdk.store.folder import DeviceStore, Erasure
from edge_sdk.store.journal import Journal, with_journal
from protocol.origins import Clock, Origin, microseconds
from protocol.receipts.selector import Found, Selector


def search(store: DeviceStore, selector: Selector, clock: Clock) -> Found:
    remembered = _remembered(store, selector, clock)
    with store.database.transaction():
        found = store.rows.origins.count(selector, clock, among=store.rows.total())
        for placed in store.rows.origins.matching(selector, clock) if remembered else ():
            remembered.pop(placed.origin, None)
    return replace(found, remembered=sum(len(ids - {""}) or 1 for ids in remembered.values()))


def erase(store: DeviceStore, selector: Selector, clock: Clock, withdrawal: str = "") -> Found:
    """At once, and for good: the flows cannot be added again. The disk is yet to be scrubbed."""
    with store.database.deleting(), store.change():
        found, latest = search(store, selector, clock), 0
        for placed in store.rows.origins.matching(selector, clock) if found.flows else ():
            store.rows.delete_copies(placed.row, placed.label, placed.copies, placed.since)
            store.rows.origins.delete(placed)
            latest = max(latest, placed.time if clock.believes(placed.time) else 0)
        store.silences.erase(selector)
        store.erasures[selector.id] = Erasure(selector, found, latest, withdrawal)
    return found


def erase_undated(store: DeviceStore, selector: Selector, clock: Clock) -> int:
    """Flows without a valid time age from the day on which their row was first stored."""
    origins, flows = store.rows.origins, 0
    for digest, label, copies in _added_before(store, selector):
        placed = [each for each in origins.of(digest) if each.label == label]
        if undated := copies - sum(each.copies for each in placed if clock.believes(each.time)):
            for each in placed:
                if not clock.believes(each.time):
                    origins.delete(each)
            store.rows.delete_copies(digest, label, undated)
            flows += undated
    return flows


def withdraw_flow(store: DeviceStore, withdrawal: str, digest: bytes, origin: Origin) -> int:
    """How many copies had this origin, or none that is known.

    A row that loses all its copies waits in quarantine, so that it can help with its removal.
    """
    rows, execute = store.rows, store.database.execute
    held = execute("SELECT label, copies FROM rows WHERE digest = ? AND withdrawal = ''", digest)
    alike, flows = rows.origins.of(digest, like=origin), 0
    for label, copies in held:
        leaving = [each for each in alike if each.label == label]
        staying = rows.origins.copies(digest, label) - sum(each.copies for each in leaving)
        for each in leaving:
            rows.note_withdrawn(withdrawal, digest, each.origin)
        if staying:
            rows.delete_copies(digest, label, copies - rows.origins.copies(digest, label))
            for each in leaving:
                rows.delete_copies(digest, label, each.copies, each.since)
                rows.origins.delete(each)
        else:
            query = "UPDATE rows SET withdrawal = ? WHERE digest = ? AND label = ?"
            execute(query, withdrawal, digest, label)
        flows += copies - staying
    if flows:
        rows.note_withdrawn(withdrawal, digest, origin)
    return flows


def _remembered(store: DeviceStore, selector: Selector, clock: Clock) -> dict[Origin, set[str]]:
    """The ids of the matching flows that detection keeps."""
    tombstones = Tombstones([Tombstone(selector, selector.cutoff + clock.ahead)], clock)
    found: dict[Origin, set[str]] = {}

    def gather(journal: Journal) -> None:
        for name, origin in journal.origins():
            if tombstones.refuse(*origin):
                found.setdefault(origin, set()).add(name)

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
