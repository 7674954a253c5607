"""How long quick removals can be relied on, as the `methods` benchmark measured it."""

from coordinator.state.ledger import Wear

HORIZON = Wear(rounds=130, removals=15)


def advice(wear: Wear) -> str:
    if wear.rounds <= HORIZON.rounds and wear.removals < HORIZON.removals:
        return ""
    return (
        f"Retraining is advised: after {wear.rounds} rounds and {wear.removals} quick removals, "
        "the next removal may fail its audit and take long. Run `rescind train --from-scratch`."
    )
