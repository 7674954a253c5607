"""The unlearning methods, by name."""

from coordinator.methods.arfu.method import ARFU, arfu
from coordinator.methods.arfu.profiles import PROFILES
from coordinator.methods.discard import DISCARD
from coordinator.methods.feddam import FEDDAM
from coordinator.methods.retrain import RETRAIN
from coordinator.methods.subtract import SUBTRACT
from coordinator.removal.case import Method
from protocol.errors import RescindError

METHODS = {method.name: method for method in (DISCARD, ARFU, SUBTRACT, FEDDAM, RETRAIN)}


def methods_with(arfu_profile: str) -> dict[str, Method]:
    if arfu_profile not in PROFILES:
        raise RescindError(
            f"arfu has no profile {arfu_profile!r}; choose from {', '.join(PROFILES)}"
        )
    return METHODS | {"arfu": arfu(PROFILES[arfu_profile])}
