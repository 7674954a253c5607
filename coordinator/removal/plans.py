"""The methods that a request tries, in order."""

import re

from protocol.errors import RescindError

# `discard` applies only to data that never trained the model.
OPERATOR = ("discard", "subtract", "retrain")
WITHDRAWAL = ("discard", "arfu", "subtract", "retrain")
CLASS = ("feddam", "retrain")
OWN = ("retrain",)
EXACT = ("exact",)


def starting_at(method: str, plan: tuple[str, ...]) -> list[str]:
    """A named method goes first, and escalates to those that follow it."""
    if method == "auto":
        return list(plan)
    if method not in plan:
        raise RescindError(f"{method!r} cannot serve this request; use auto, {', '.join(plan)}")
    return list(plan[plan.index(method) :])


def for_devices(method: str, *, withdrawn: bool, compromised: bool) -> list[str]:
    if method in ("arfu", "feddam") and compromised:
        raise RescindError(
            f"{method} needs the device's help, so for a compromised one use subtract"
        )
    if method == "feddam":
        # Never by default: it takes the device's updates on trust, and changes only outputs.
        return ["discard", "feddam", "subtract", "retrain"]
    if method == "arfu" and not withdrawn:
        raise RescindError(
            "arfu needs the device's own help, so it serves `rescind-edge withdraw` only; "
            "for a device that is offline or untrusted, use subtract"
        )
    return starting_at(method, WITHDRAWAL if withdrawn and not compromised else OPERATOR)


def after_approximate(method: str) -> list[str]:
    """A run from scratch may have made the removal exact since."""
    return ["retrain"] if method == "retrain" else ["discard", "retrain"]


def check_custom(name: str) -> None:
    """A receipt must not pass a user's method off as one of Rescind's."""
    if not re.fullmatch(r"[a-z][a-z0-9-]{0,39}", name) or name in (
        "auto",
        *WITHDRAWAL,
        *CLASS,
        *EXACT,
    ):
        raise RescindError(f"{name!r} cannot name a method; use a new word in lower case")
