"""The unlearning methods, by name."""

from typing import get_args

from msgspec.structs import replace

from coordinator.methods.arfu import profiles as arfu_profiles
from coordinator.methods.arfu.method import ARFU, arfu
from coordinator.methods.discard import DISCARD
from coordinator.methods.exact import EXACT
from coordinator.methods.feddam import profiles as feddam_profiles
from coordinator.methods.feddam.method import FEDDAM, feddam
from coordinator.methods.retrain import RETRAIN
from coordinator.methods.subtract import SUBTRACT
from coordinator.removal.case import Method
from protocol.errors import RescindError

METHODS = {method.name: method for method in (DISCARD, ARFU, SUBTRACT, FEDDAM, RETRAIN, EXACT)}


def methods_with(
    arfu_profile: str, feddam_profile: str = "calibrated", aggregation: str = "fedavg"
) -> dict[str, Method]:
    for what, chosen, choices in (
        ("arfu has no profile", arfu_profile, arfu_profiles.PROFILES),
        ("feddam has no profile", feddam_profile, feddam_profiles.PROFILES),
        ("feddam has no aggregation", aggregation, get_args(feddam_profiles.Aggregation)),
    ):
        if chosen not in choices:
            raise RescindError(f"{what} {chosen!r}; choose from {', '.join(choices)}")
    return METHODS | {
        "arfu": arfu(arfu_profiles.PROFILES[arfu_profile]),
        "feddam": feddam(
            replace(feddam_profiles.PROFILES[feddam_profile], aggregation=aggregation)
        ),
    }
