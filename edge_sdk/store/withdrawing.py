"""Begin a withdrawal. From this moment its rows stay out of training."""

import secrets
from collections.abc import Callable, Iterable

from edge_sdk.common.readers.flows import Batch
from edge_sdk.common.storage.database import temporary_database
from edge_sdk.store.folder import DeviceStore, Pending
from protocol.errors import InvalidInput, NotFound, WrongState
from protocol.receipts.withdrawal import Withdrawal

MOST_OPEN = 15  # a hello carries 16, and one is kept for withdrawing the whole device

OnCount = Callable[[int], object]


def withdraw_device(store: DeviceStore, on_count: OnCount | None = None) -> str:
    """The withdrawal's id. Asking again gives the same one."""
    return _after_counting(store, lambda: _file_device(store), on_count)


def withdraw_rows(
    store: DeviceStore, batches: Iterable[Batch], on_count: OnCount | None = None
) -> str:
    """All of the rows or none. Asking again for the same rows gives the same id."""
    with temporary_database() as named:  # a pipe can be read only once
        named.execute("CREATE TABLE flows (line, digest)")
        for batch in batches:
            flows = zip(batch.lines, store.rows.digests(batch.flows), strict=True)
            named.executemany("INSERT INTO flows VALUES (?, ?)", flows)
        query = "SELECT line, digest FROM flows ORDER BY rowid"
        return _after_counting(store, lambda: _file_rows(store, named.execute(query)), on_count)


def _after_counting(store: DeviceStore, file: Callable[[], str], on_count: OnCount | None) -> str:
    """The count comes from a rehearsal, so that nothing is locked while somebody thinks it over."""
    if on_count:
        with store.database.transaction(rehearsal=True):
            count = store.rows.covered_by(file())
        on_count(count)
    with store.change():
        return file()


def _file_device(store: DeviceStore) -> str:
    for pending in store.withdrawals.values():
        if pending.withdrawal.scope == "device":
            return pending.withdrawal.id
    if store.state.removed:
        raise WrongState("the operator has already removed this device; see its receipts")
    name = secrets.token_hex(16)
    store.rows.quarantine_all(name)
    return _file(store, Withdrawal(name, "device", store.rows.total()))


def _file_rows(store: DeviceStore, flows: Iterable[tuple[int, bytes]]) -> str:
    name, holders = secrets.token_hex(16), set()
    for line, digest in flows:
        if (holder := store.rows.quarantine(name, digest)) is None:
            raise NotFound(
                f"this device does not hold the row at line {line}; nothing was withdrawn, "
                "so remove that row and ask again"
            )
        holders.add(holder)
    if not holders:
        raise InvalidInput("no rows were given; leave --rows out to withdraw the whole device")
    if name not in holders:  # the one to wait for is the last that is open, if any is
        earlier = (*store.all_withdrawals(), *store.open_withdrawals())
        return next(p.withdrawal.id for p in reversed(earlier) if p.withdrawal.id in holders)
    if len(store.open_withdrawals()) >= MOST_OPEN:
        raise WrongState(f"{MOST_OPEN} withdrawals are still open; wait for their receipts")
    return _file(store, Withdrawal(name, "rows", store.rows.covered_by(name)))


def _file(store: DeviceStore, withdrawal: Withdrawal) -> str:
    store.withdrawals[withdrawal.id] = Pending(withdrawal, place=len(store.withdrawals) + 1)
    return withdrawal.id
