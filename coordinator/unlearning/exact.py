"""`exact`: leave the data's statistics out, and solve again. That is all a retraining would do."""

import copy
from typing import get_args

from coordinator.audit.decision import PROVENANCE, Policy
from coordinator.audit.utility import release_check, wreck_note
from coordinator.models.forest import collecting
from coordinator.store.ledger import Draft
from coordinator.training.environment import Environment
from coordinator.unlearning.method import Candidate, Job, Method, Occasion, call_fleet
from protocol.receipts.statement import Scope


def _run(job: Job, env: Environment) -> Candidate:
    return (_without_devices if job.devices else _regrown)(job, env)


def _without_devices(job: Job, env: Environment) -> Candidate:
    """A device that withdrew only some rows counts the others again."""
    known = env.ledger.statistics(draft := env.ledger.draft())
    named = {device.name for device in job.devices}
    staying = [
        device for device in env.active() if device.name in named and device.pseudonym in known
    ]
    env.roll_call([device.name for device in staying])
    counted = len(collecting.collect(env, draft, staying, env.patience))
    collecting.solve(env, draft)
    # Utility cannot refuse this method, so a withdrawal would be a way past the release check.
    if counted and _is_worse(env, draft):
        draft, counted = env.ledger.draft(), 0
        collecting.solve(env, draft)
    return _candidate(draft, counted, len(staying))


def _regrown(job: Job, env: Environment) -> Candidate:
    """A class or own rows have shaped the forest, and with it every device's statistics."""
    call_fleet(job, env, "count their rows again")
    base, devices = collecting.fresh_draft(env), env.active()
    counted = len(collecting.collect(env, draft := copy.deepcopy(base), devices))
    collecting.solve(env, draft)
    if note := wreck_note(env.predictions(base), env.predictions(draft)):
        return Candidate(base, {"devices_counted_again": 0}, [note])
    return _candidate(draft, counted, len(devices))


def _is_worse(env: Environment, draft: Draft) -> bool:
    check = release_check(env.predictions(env.ledger.draft()), env.predictions(draft))
    return check.verdict == "failed"


def _candidate(draft: Draft, counted: int, wanted: int) -> Candidate:
    note = f"The other rows of {wanted - counted} device(s) are left out until the next training."
    return Candidate(draft, {"devices_counted_again": counted}, [note] * (counted < wanted))


EXACT = Method(
    "exact",
    "The data's statistics were left out, and the model was solved again.",
    Policy("exact", dict.fromkeys(get_args(Scope), (PROVENANCE,))),
    _run,
    default_for=get_args(Occasion),
    books="statistics",
)
