"""The methods, and the plans and choices that follow from what each says of itself."""

import re
from collections.abc import Mapping
from typing import TypeVar

from msgspec.structs import replace

from coordinator.models.family import ModelFamily
from coordinator.store.records import Request, is_own_source
from coordinator.unlearning.arfu import profiles as arfu_profiles
from coordinator.unlearning.arfu.method import ARFU, arfu
from coordinator.unlearning.custom import Unlearn, custom
from coordinator.unlearning.discard import DISCARD
from coordinator.unlearning.exact import EXACT
from coordinator.unlearning.feddam import profiles as feddam_profiles
from coordinator.unlearning.feddam.method import FEDDAM, feddam
from coordinator.unlearning.method import Method, Occasion
from coordinator.unlearning.retrain import RETRAIN
from coordinator.unlearning.subtract import SUBTRACT
from protocol.errors import InvalidInput
from protocol.receipts.statement import Scope

T = TypeVar("T")
Methods = Mapping[str, Method]

AUTO = "auto"
# A request that one of them cannot meet escalates down this list.
METHODS = {
    method.name: method
    for method in (
        DISCARD,
        ARFU,
        FEDDAM,
        SUBTRACT,
        RETRAIN,
        EXACT,
    )
}


def configured(
    arfu_profile: str = "calibrated",
    feddam_profile: str = "calibrated",
    aggregation: str = "fedavg",
    own: Mapping[str, Unlearn] | None = None,
) -> dict[str, Method]:
    """With other settings, and with a user's `own` methods just ahead of `subtract`."""
    steered = arfu(_choose("arfu has no profile", arfu_profile, arfu_profiles.PROFILES))
    profile = _choose("feddam has no profile", feddam_profile, feddam_profiles.PROFILES)
    rule = _choose("feddam has no aggregation", aggregation, feddam_profiles.AGGREGATIONS)
    ours = METHODS | {"arfu": steered, "feddam": feddam(replace(profile, aggregation=rule))}
    theirs = [(_checked(name), custom(name, unlearn)) for name, unlearn in (own or {}).items()]
    listed, place = list(ours.items()), list(ours).index(SUBTRACT.name)
    return dict(listed[:place] + theirs + listed[place:])


def plan(
    methods: Methods,
    family: ModelFamily,
    scope: Scope,
    first: str = AUTO,
    *,
    withdrawn: bool = False,
    compromised: bool = False,
) -> list[str]:
    """The methods that a request tries, in order."""
    about_devices: Occasion = "withdrawal" if withdrawn and not compromised else "operator"
    occasion = scope if scope == "class" or scope == "own" else about_devices
    able = [
        m.name for m in methods.values() if m.books == family.books and scope in m.policy.required
    ]
    usual = [name for name in able if occasion in methods[name].default_for]
    if first == AUTO:
        return usual
    if first not in able:
        raise InvalidInput(f"{first!r} cannot serve this request; use auto, {', '.join(usual)}")
    if methods[first].needs_device and compromised:
        raise InvalidInput(
            f"{first} needs the device's help, so for a compromised one use subtract"
        )
    if methods[first].needs_withdrawal and not withdrawn:
        raise InvalidInput(
            f"{first} needs the device's own help, so it serves `rescind-edge withdraw` only; "
            "for a device that is offline or untrusted, use subtract"
        )
    # A method from outside the usual ones is still spared data that never trained the model.
    spared = [DISCARD.name] if first not in usual and DISCARD.name in usual else []
    return [*spared, first, *(name for name in usual if able.index(name) > able.index(first))]


def plan_for(methods: Methods, family: ModelFamily, request: Request, first: str) -> list[str]:
    """Flows that were erased are gone at once, so their device cannot help to undo them."""
    asked = request.asked
    scope = "own" if any(map(is_own_source, request.sources)) else asked.scope
    withdrawn = bool(request.withdrawal) and not asked.selector
    return plan(methods, family, scope, first, withdrawn=withdrawn, compromised=asked.compromised)


def plan_anew(methods: Methods, family: ModelFamily, request: Request) -> list[str]:
    """By the method that it asked for, unless that cannot serve it, as after a switch."""
    try:
        found = plan_for(methods, family, request, request.method)
    except InvalidInput:
        found = plan_for(methods, family, request, AUTO)
    return [DISCARD.name, found[-1]] if request.erased and not request.sources else found


def plan_after_approximate(family: ModelFamily, first: str) -> list[str]:
    """A run from scratch, or a switch, may have made the removal exact since."""
    if family.books == EXACT.books:
        return [EXACT.name]
    return [RETRAIN.name] if first == RETRAIN.name else [DISCARD.name, RETRAIN.name]


def withdrawal_choices() -> list[str]:
    """What a withdrawal from a network may be made to start with."""
    able = (m for m in METHODS.values() if m.books == "updates" and "rows" in m.policy.required)
    return [AUTO, *(method.name for method in able if method is not DISCARD)]


def _choose(complaint: str, name: str, choices: Mapping[str, T]) -> T:
    if name not in choices:
        raise InvalidInput(f"{complaint} {name!r}; choose from {', '.join(choices)}")
    return choices[name]


def _checked(name: str) -> str:
    """A receipt must not pass a user's method off as one of Rescind's."""
    if not re.fullmatch(r"[a-z][a-z0-9-]{0,39}", name) or name in (AUTO, *METHODS):
        raise InvalidInput(f"{name!r} cannot name a method; use a new word in lower case")
    return name
