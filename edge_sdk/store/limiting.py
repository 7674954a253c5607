"""Change what a device may use and keep: as its owner wants, or as the fleet's operator orders."""

from collections.abc import Callable, Mapping

from msgspec.structs import replace

from edge_sdk.common.storage.database import Records
from edge_sdk.store import adding, sample
from edge_sdk.store.folder import DeviceStore, Limits
from edge_sdk.store.journal import forget_counts
from protocol.errors import InvalidInput, NotFound, WrongState
from protocol.model.manifest import Model
from protocol.settings import RANGES, checked_limit
from protocol.wire.messages import Compliance, Orders

_COMPLIANCE = "compliance"


def change(
    store: DeviceStore, switches: Mapping[str, bool | None], **numbers: int | None
) -> Limits:
    changes = {name: checked_limit(name, n) for name, n in numbers.items() if n is not None}
    changes |= {name: bool(is_on) for name, is_on in switches.items() if is_on is not None}
    if not changes:
        return store.limits
    with store.change():
        store.chosen_limits["limits"] = own = replace(store.own_limits, **changes)
        if "orders" in changes:  # they are sent again
            _take(store, Orders(), Compliance())
        if overruled := [n for n in changes if getattr(store.limits, n) != getattr(own, n)]:
            raise WrongState(
                f"the fleet's operator has set {overruled[0]}; ask there, or add --no-orders"
            )
        _keep_to_limits(store)
        if not own.origins:
            store.rows.origins.delete_all()
    if changes.get("origins") is False:
        store.scrub()
    if changes.get("share_alerts") is False:
        forget_counts(store.folder)
    return store.limits


def compliance(store: DeviceStore) -> Compliance:
    return Records(store.database, "meta", Compliance).get(_COMPLIANCE) or Compliance()


def obey(store: DeviceStore, orders: Orders, in_service: Callable[[], Model]) -> None:
    """They count as taken only at the end, so a crash repeats them."""
    if orders.digest == compliance(store).digest:
        return
    is_refused, failures = not store.own_limits.orders, dict[str, str]()
    for order in () if is_refused else orders.labels:
        try:
            adding.correct(store, in_service, [order.id], order.label, share=order.share)
        except (InvalidInput, NotFound, WrongState) as error:
            failures[str(order.number)] = str(error).partition(";")[0][:500]
    with store.change():
        is_refused = not store.own_limits.orders
        _take(
            store,
            Orders() if is_refused else orders,
            Compliance(orders.digest, is_refused, failures),
        )
        _keep_to_limits(store)


def _take(store: DeviceStore, orders: Orders, result: Compliance) -> None:
    """A newer coordinator may know more limits."""
    known = {name: checked_limit(name, n) for name, n in orders.limits.items() if name in RANGES}
    store.orderable["ordered limits"] = known
    store.silences.take_ordered(orders.silences)
    Records(store.database, "meta", Compliance)[_COMPLIANCE] = result


def _keep_to_limits(store: DeviceStore) -> None:
    if store.limits.keep_days:
        store.rows.date_undated()
    sample.make_room(store)
