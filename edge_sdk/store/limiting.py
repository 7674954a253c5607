"""Change what a device may use and keep."""

from msgspec.structs import replace

from edge_sdk.store import sample
from edge_sdk.store.folder import DeviceStore, Limits
from edge_sdk.store.journal import forget_counts
from protocol.errors import InvalidInput

_RANGES = {
    "threads": (1, 1024),
    "rows": (1, 2**40),
    "bytes_per_day": (0, 2**60),
    "keep_days": (0, 10_000),
}


def change(
    store: DeviceStore, origins: bool | None, share_alerts: bool | None, **numbers: int | None
) -> Limits:
    changes = {name: _checked(name, n) for name, n in numbers.items() if n is not None}
    switches = {"origins": origins, "share_alerts": share_alerts}
    changes |= {name: bool(is_on) for name, is_on in switches.items() if is_on is not None}
    if not changes:
        return store.limits
    with store.change():
        store.chosen_limits["limits"] = limits = replace(store.limits, **changes)
        if limits.keep_days:
            store.rows.date_undated()
        if "rows" in changes:
            sample.make_room(store)
        if not limits.origins:
            store.rows.origins.delete_all()
    if origins is not None and not origins:
        store.scrub()
    if share_alerts is not None and not share_alerts:
        forget_counts(store.folder)
    return limits


def _checked(name: str, value: int) -> int:
    least, most = _RANGES[name]
    if not isinstance(value, int) or not least <= value <= most:
        raise InvalidInput(f"{name} must be a whole number from {least} to {most:,}")
    return int(value)
