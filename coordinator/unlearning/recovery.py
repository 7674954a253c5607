"""A few gentle rounds on the remaining devices, after an approximate removal."""

from coordinator.store.ledger import Draft
from coordinator.training.environment import Environment, NoQuorum
from coordinator.training.fedavg import train_round
from coordinator.training.learning_rates import LocalTraining

SCHEDULE = (LocalTraining(4e-3, steps=70), LocalTraining(7e-4, steps=70))


def recover(env: Environment, draft: Draft, subjects: list[str]) -> int:
    """How many rounds were run. Without a quorum the removal goes on without them.

    A device that withdrew only some rows sits them out: what it kept may be poison that those
    rows were hiding.
    """
    if not env.call_quorum():
        return 0
    fastest = env.recipe.learning_rate
    for done, local in enumerate(SCHEDULE):
        env.progress("recovery rounds", done / len(SCHEDULE))
        try:
            train_round(
                env,
                draft,
                LocalTraining(min(local.learning_rate, fastest), local.steps),
                benched=subjects,
            )
        except NoQuorum:
            return done
    return len(SCHEDULE)


def recovery_notes(rounds: int) -> list[str]:
    if rounds == len(SCHEDULE):
        return []
    return [f"No quorum of devices was online, so {rounds} of {len(SCHEDULE)} recovery rounds ran."]
