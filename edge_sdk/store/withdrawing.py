"""Begin a withdrawal. From this moment its rows stay out of training."""

import secrets
from collections.abc import Callable, Iterable

from msgspec.structs import replace

from edge_sdk.common.readers.flows import Batch
from edge_sdk.common.storage.database import Records, temporary_database
from edge_sdk.store import erasing
from edge_sdk.store.folder import DeviceStore, Pending
from edge_sdk.store.rows import DAY, places_of
from protocol.errors import InvalidInput, NotFound, WrongState
from protocol.origins import NOWHERE
from protocol.receipts.selector import Selector
from protocol.receipts.withdrawal import Withdrawal

MOST_OPEN = 15  # a hello carries 16, and one is kept for withdrawing the whole device

OnCount = Callable[[int], object]
Flow = tuple[int, bytes, int, bytes, bytes]  # its line, its digest and its place


def withdraw_device(
    store: DeviceStore, on_count: OnCount | None = None, reference: str = ""
) -> str:
    """The withdrawal's id. Asking again gives the same one."""
    return _after_counting(store, lambda: _of_device(store), on_count, reference)


def withdraw_rows(
    store: DeviceStore,
    batches: Iterable[Batch],
    on_count: OnCount | None = None,
    reference: str = "",
) -> str:
    """All of the rows or none. Asking again for the same rows gives the same id."""
    with temporary_database() as named:  # a pipe can be read only once
        named.execute("CREATE TABLE flows (line, digest, time, source, destination)")
        for batch in batches:
            flows = zip(
                batch.lines, store.rows.digests(batch.flows), places_of(batch.placed()), strict=True
            )
            named.executemany(
                "INSERT INTO flows VALUES (?, ?, ?, ?, ?)",
                ((line, digest, *place) for line, digest, place in flows),
            )
        query = "SELECT * FROM flows ORDER BY rowid"
        return _after_counting(
            store, lambda: _of_rows(store, named.execute(query)), on_count, reference
        )


def withdraw_selected(
    store: DeviceStore,
    select: Callable[[bytes], Selector],
    on_count: OnCount | None = None,
    reference: str = "",
) -> str:
    """`select` makes the selector from a salt. Asking again while it is open gives the same id."""
    return _after_counting(store, lambda: _of_selected(store, select), on_count, reference)


def withdraw_aged(store: DeviceStore, now: float) -> bool:
    """Whether flows had outlived the device's limit. It asks once a day at most."""
    times = Records(store.database, "meta", float)
    with store.database.transaction():
        is_due = store.limits.keep_days and now >= (times.get("aged") or 0) + DAY
        if not is_due or store.has_left or len(store.open_withdrawals()) >= MOST_OPEN:
            return False
        name, selector = secrets.token_hex(16), store.too_old(now)
        undated = erasing.erase_undated(store, selector)
        if not (undated or erasing.search(store, selector).flows):
            return False
        flows = undated + erasing.erase(store, selector, name).flows
        reference = f"kept for {store.limits.keep_days:,} days at most"
        _file(store, Withdrawal(name, "rows", flows, reference, selector))
        times["aged"] = now
    return True


def _after_counting(
    store: DeviceStore, begin: Callable[[], Withdrawal], on_count: OnCount | None, reference: str
) -> str:
    """The count comes from a rehearsal, so that nothing is locked while somebody thinks it over."""
    if on_count:
        with store.database.transaction(rehearsal=True):
            asked = begin()
            is_new = store.withdrawals.get(asked.id) is None
            count = asked.rows if is_new else store.rows.covered_by(asked.id)
        on_count(count)
    with store.change():
        if store.withdrawals.get((asked := begin()).id) is None:
            _file(store, replace(asked, reference=reference))
    return asked.id


def _of_device(store: DeviceStore) -> Withdrawal:
    for pending in store.withdrawals.values():
        if pending.withdrawal.scope == "device":
            return pending.withdrawal
    if store.state.removed:
        raise WrongState("the operator has already removed this device; see its receipts")
    name = secrets.token_hex(16)
    store.rows.quarantine_all(name)
    return Withdrawal(name, "device", store.rows.total())


def _of_rows(store: DeviceStore, flows: Iterable[Flow]) -> Withdrawal:
    rows, name, holders = store.rows, secrets.token_hex(16), set()
    held = rows.total()
    for line, digest, time, source, destination in flows:
        if (place := (time, source, destination)) == NOWHERE:
            holder = rows.quarantine(name, digest)
        elif erasing.withdraw_flow(store, name, digest, place):
            holder = name
        else:
            holder = rows.withdrawal_of(digest, place) or rows.holder(digest)
        if holder is None:
            raise NotFound(
                f"this device does not hold the row at line {line}; nothing was withdrawn, "
                "so remove that row and ask again"
            )
        holders.add(holder)
    if not holders:
        raise InvalidInput("no rows were given; leave --rows out to withdraw the whole device")
    if name not in holders:  # the one to wait for is the last that is open, if any is
        earlier = (*store.all_withdrawals(), *store.open_withdrawals())
        return next(p.withdrawal for p in reversed(earlier) if p.withdrawal.id in holders)
    _require_room(store)
    return Withdrawal(name, "rows", rows.covered_by(name) + held - rows.total())


def _of_selected(store: DeviceStore, select: Callable[[bytes], Selector]) -> Withdrawal:
    name, selector = secrets.token_hex(16), select(secrets.token_bytes(16))
    if store.has_left:
        raise WrongState("this device has left its fleet, with all its flows; see its receipts")
    for pending in store.open_withdrawals():
        asked = pending.withdrawal.selector
        is_same = asked and replace(select(asked.salt), asked=asked.asked) == asked
        if is_same and not erasing.search(store, selector).flows:
            return pending.withdrawal
    _require_room(store)
    if store.rows.distinct() and (lacking := selector.lacking(store.rows.places.known())):
        raise WrongState(
            f"this device knows no {lacking} of its flows, so nothing was withdrawn; add their "
            "files again if those have them, or use --rows"
        )
    found = erasing.erase(store, selector, name)
    return Withdrawal(name, "rows", found.flows, selector=selector, unsearched=found.unsearched)


def _require_room(store: DeviceStore) -> None:
    if len(store.open_withdrawals()) >= MOST_OPEN:
        raise WrongState(f"{MOST_OPEN} withdrawals are still open; wait for their receipts")


def _file(store: DeviceStore, withdrawal: Withdrawal) -> None:
    store.withdrawals[withdrawal.id] = Pending(withdrawal, place=len(store.withdrawals) + 1)
