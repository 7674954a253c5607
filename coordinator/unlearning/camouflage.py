"""Withdrawn attack rows may have been camouflage for poison that their device keeps.

The sign is that many of them pass a model that has learned from the device since, and clearly
fewer pass one that has not. No gate sees a backdoor, so such a device is paused.
"""

from coordinator.store.ledger import Draft
from coordinator.training.environment import Environment
from coordinator.training.sites import ask_about_withdrawn
from coordinator.unlearning.method import Job

_FEW_ROWS = 10
_MANY, _CLEARLY = 5.0, 10.0  # percent of those rows
NOTE = (
    "With a device's other rows, its withdrawn attacks passed as benign, which suggests a "
    "backdoor. So none of its rows took part, and it is paused. Look at them before you resume it."
)


def doubted(job: Job, env: Environment, taught: Draft) -> dict[str, float]:
    """The devices of whose withdrawn attacks many pass, and the percentage."""
    return {
        name: 100 * passed / caught
        for name, (passed, caught) in _passing(job, env, taught).items()
        if passed >= _FEW_ROWS and 100 * passed > _MANY * caught
    }


def confirmed(job: Job, env: Environment, untaught: Draft, doubts: dict[str, float]) -> list[str]:
    """Those of whose attacks clearly fewer pass a model that none of the doubted has taught."""
    bounds = {name: max(share - _CLEARLY, share / 2) for name, share in doubts.items()}
    return [
        name
        for name, (passed, caught) in _passing(job, env, untaught).items()
        if name in bounds and 100 * passed < bounds[name] * caught
    ]


def _passing(job: Job, env: Environment, draft: Draft) -> dict[str, tuple[int, int]]:
    """By device: of its withdrawn attack rows that are caught now, those that pass, and all."""
    benign, found = env.model.classes.benign, {}
    withdrawals = {
        request.subjects[0]: request.withdrawal
        for request in job.requests
        if request.withdrawal and request.asked.scope == "rows" and not request.asked.selector
    }
    answers = ask_about_withdrawn(env, env.preview(draft), withdrawals) if withdrawals else {}
    for name, cells in answers.items():
        caught = [cell for cell in cells if {cell.label, cell.before}.isdisjoint(benign)]
        found[name] = sum(c.rows for c in caught if c.after in benign), sum(c.rows for c in caught)
    return found
