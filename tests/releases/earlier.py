"""The releases whose folders are kept here, and how to compare what those show."""

from pathlib import Path

from coordinator import Coordinator
from edge_sdk import Device

HERE = Path(__file__).parent
RELEASES = ["0.1.0", "0.2.0", "0.3.0"]


def holds(new, old):
    """Whether `new` says all that `old` said. It may say more."""
    if isinstance(old, dict):
        return all(key in new and holds(new[key], item) for key, item in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds, new, old))
    return new == old


def shown(folder):
    """What a kept fleet and one of its devices say of themselves."""
    operator, device = Coordinator(folder / "fleet"), Device(folder / "devices/d3")
    return {
        "devices": operator.devices(),
        "requests": [(request.state, request.removal) for request in operator.requests()],
        "models": operator.models(),
        "rows": device.status().rows,
        "classes": [each.fleet_class or each.label for each in device.detect(folder / "flows.csv")],
    }
