"""Begin a withdrawal. From this moment its rows stay out of training."""

import secrets
from collections.abc import Callable, Iterable

from msgspec import msgpack
from msgspec.structs import astuple, replace

from edge_sdk.common.readers.flows import Batch
from edge_sdk.common.storage.database import Records
from edge_sdk.store import erasing
from edge_sdk.store.arrivals import DAY
from edge_sdk.store.folder import DeviceStore, Pending
from edge_sdk.store.journal import with_journal
from edge_sdk.store.rows import origins_of
from protocol.errors import InvalidInput, NotFound, WrongState
from protocol.origins import NOWHERE, Clock, Origin
from protocol.receipts.selector import Selector, opening, order_and_statement
from protocol.receipts.withdrawal import Withdrawal

MOST_OPEN = 15  # a hello carries 16, and one is kept for withdrawing the whole device

OnCount = Callable[[int], object]
Flow = tuple[int, bytes, Origin]  # its line, its digest and its origin


def withdraw_device(
    store: DeviceStore, on_count: OnCount | None = None, reference: str = ""
) -> str:
    """The withdrawal's id. Asking again gives the same one."""
    return _after_counting(store, lambda: Pending(_of_device(store)), on_count, reference)


def withdraw_rows(
    store: DeviceStore,
    batches: Iterable[Batch],
    on_count: OnCount | None = None,
    reference: str = "",
) -> str:
    """All of the rows or none. Asking again for the same rows gives the same id."""
    pages = []  # a pipe can be read only once, and no file may get the flows' addresses
    for batch in batches:
        digests, origins = store.rows.digests(batch.flows), origins_of(batch.with_origins())
        pages.append(msgpack.encode(list(zip(batch.lines, digests, origins, strict=True))))

    def begin() -> Pending:
        flows = (flow for page in pages for flow in msgpack.decode(page, type=list[Flow]))
        return Pending(_of_rows(store, flows))

    return _after_counting(store, begin, on_count, reference)


def withdraw_selected(
    store: DeviceStore,
    select: Callable[..., Selector],
    on_count: OnCount | None = None,
    reference: str = "",
) -> str:
    """`select` is `Selector.of` with its terms. Asking again while it is open gives the same id."""
    return _after_counting(store, lambda: _of_selected(store, select), on_count, reference)


def withdraw_aged(store: DeviceStore, clock: Clock) -> bool:
    """Whether flows had outlived the device's limit. It asks once a day at most."""
    if not (selector := store.too_old()) or not selector.until:
        return False
    oldest, now = selector.until.timestamp(), selector.asked.timestamp()
    with_journal(
        store.folder, lambda journal: journal.forget_before(oldest, clock, store.barred_notes())
    )
    times = Records(store.database, "meta", float)
    with store.database.transaction():
        is_due = abs(now - (times.get("aged") or 0)) >= DAY
        if not is_due or store.has_left or len(store.open_withdrawals()) >= MOST_OPEN:
            return False
        name, undated = secrets.token_hex(16), erasing.erase_undated(store, selector, clock)
        if not (undated or erasing.search(store, selector, clock).flows):
            return False
        flows = undated + erasing.erase(store, selector, clock, name).flows
        reference = f"kept for {store.limits.keep_days:,} days at most"
        _file(store, Pending(Withdrawal(name, "rows", flows, selector=selector)), reference)
        times["aged"] = now
    return True


def _after_counting(
    store: DeviceStore, begin: Callable[[], Pending], on_count: OnCount | None, reference: str
) -> str:
    """The count comes from a rehearsal, so that nothing is locked while somebody thinks it over."""
    if on_count:
        with store.database.transaction(rehearsal=True):
            asked = begin().withdrawal
            is_new = store.withdrawals.get(asked.id) is None
            count = asked.rows if is_new else store.rows.covered_by(asked.id)
        on_count(count)
    with store.change():
        if store.withdrawals.get((pending := begin()).withdrawal.id) is None:
            _file(store, pending, reference)
    return pending.withdrawal.id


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
    for line, digest, origin in flows:
        if origin == NOWHERE:
            holder = rows.quarantine(name, digest)
        elif erasing.withdraw_flow(store, name, digest, origin):
            holder = name
        else:
            holder = rows.withdrawal_of(digest, origin) or rows.holder(digest)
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


def _of_selected(store: DeviceStore, select: Callable[..., Selector]) -> Pending:
    name, salt, secret = secrets.token_hex(16), secrets.token_bytes(16), store.profile.secret
    (order, stated), clock = order_and_statement(select, secret, salt), store.clock()
    order = replace(order, asked=clock.moment)  # the device's own clock may be behind
    if store.has_left:
        raise WrongState("this device has left its fleet, with all its flows; see its receipts")
    for pending in store.open_withdrawals():
        earlier = (asked := pending.withdrawal.selector) and store.erasures.get(asked.id)
        is_same = earlier and earlier.selector.is_like(order)
        if is_same and not erasing.search(store, order, clock).flows:
            return pending
    _require_room(store)
    if store.rows.distinct() and (lacking := order.lacking(store.rows.origins.known())):
        raise WrongState(
            f"this device knows no {lacking} of its flows, so nothing was withdrawn; add their "
            "files again if those have them, or use --rows"
        )
    flows, unsearched, remembered = astuple(erasing.erase(store, order, clock, name))
    withdrawal = Withdrawal(name, "rows", flows, "", stated, unsearched, remembered)
    return Pending(withdrawal, opening=opening(secret, salt).hex() if order.networks else "")


def _require_room(store: DeviceStore) -> None:
    if len(store.open_withdrawals()) >= MOST_OPEN:
        raise WrongState(f"{MOST_OPEN} withdrawals are still open; wait for their receipts")


def _file(store: DeviceStore, pending: Pending, reference: str) -> None:
    pending.withdrawal = replace(pending.withdrawal, reference=reference)
    pending.place = len(store.withdrawals) + 1
    store.withdrawals[pending.withdrawal.id] = pending
