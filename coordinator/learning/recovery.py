"""A few gentle rounds on the remaining devices, after an approximate removal."""

from coordinator.learning.context import Context
from coordinator.learning.rounds import NoQuorum, train_round
from coordinator.learning.schedule import Pace
from coordinator.state.ledger import Draft

PACES = (Pace(4e-3, steps=70), Pace(7e-4, steps=70))


def recover(context: Context, draft: Draft, subjects: list[str]) -> int:
    """How many rounds were run. Without a quorum the removal goes on without them.

    A device that withdrew only some rows sits them out: what it kept may be poison that those
    rows were hiding.
    """
    if not context.call_quorum():
        return 0
    fastest = context.recipe.learning_rate
    for done, pace in enumerate(PACES):
        context.progress("recovery rounds", done / len(PACES))
        try:
            train_round(context, draft, Pace(min(pace.rate, fastest), pace.steps), benched=subjects)
        except NoQuorum:
            return done
    return len(PACES)


def recovery_notes(rounds: int) -> list[str]:
    if rounds == len(PACES):
        return []
    return [f"No quorum of devices was online, so {rounds} of {len(PACES)} recovery rounds ran."]
