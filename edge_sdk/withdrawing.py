"""Begin a withdrawal. From this moment its rows stay out of training."""

import secrets
from collections.abc import Iterable

from edge_sdk.readers.flows import Batch
from edge_sdk.store import DeviceStore, Pending
from protocol.errors import RescindError
from protocol.withdrawal import Withdrawal

MOST_OPEN = 15  # a hello carries 16, and one is kept for withdrawing the whole device


def withdraw_device(store: DeviceStore) -> str:
    """The withdrawal's id. Asking again gives the same one."""
    with store.change() as state:
        for pending in store.withdrawals.values():
            if pending.withdrawal.scope == "device":
                return pending.withdrawal.id
        if state.removed:
            raise RescindError("the operator has already removed this device; see its receipts")
        name = secrets.token_hex(16)
        store.withdrawals[name] = Pending(
            Withdrawal(name, "device", store.rows.quarantine(name, None))
        )
        return name


def withdraw_rows(store: DeviceStore, batches: Iterable[Batch]) -> str:
    """All of the rows or none. Asking again for the same rows gives the same id."""
    name, count, earlier = secrets.token_hex(16), 0, set()
    with store.change():
        for batch in batches:
            for line, holder in zip(
                batch.lines, store.rows.withdrawals_of(batch.flows), strict=True
            ):
                if holder is None:
                    raise RescindError(
                        f"this device does not hold the row at line {line}; nothing was withdrawn, "
                        "so remove that row and ask again"
                    )
                if holder not in ("", name):
                    earlier.add(holder)
            count = store.rows.quarantine(name, batch.flows)
        if not count and earlier:
            return min(earlier)
        if not count:
            raise RescindError("no rows were given; leave --rows out to withdraw the whole device")
        if len(store.open_withdrawals()) >= MOST_OPEN:
            raise RescindError(f"{MOST_OPEN} withdrawals are still open; wait for their receipts")
        store.withdrawals[name] = Pending(Withdrawal(name, "rows", count))
    return name
