"""The method from end to end: the sweep, and what its choice puts on the receipt."""

from functools import partial

from coordinator.audit import suppression, utility
from coordinator.audit.decision import Policy
from coordinator.methods.feddam.profiles import CALIBRATED, Profile
from coordinator.methods.feddam.sweep import FORGET_LOSS, Outcome, choose, sweep
from coordinator.removal.case import Candidate, Case, Method
from protocol.statement import Scope, Settings

_REQUIRED: dict[Scope, tuple[str, ...]] = {
    "class": (suppression.NAME, utility.NAME),
    "rows": (FORGET_LOSS, utility.NAME),
    "device": (FORGET_LOSS, utility.NAME),
}


def feddam(profile: Profile) -> Method:
    return Method("feddam", Policy("suppressed", _REQUIRED), partial(_run, profile), Case.absence)


def choice(case: Case, profile: Profile, outcomes: list[Outcome]) -> Outcome:
    return choose(outcomes, lasting=profile.calibrated and not case.members)


def _run(profile: Profile, case: Case) -> Candidate:
    case.context.call_quorum()
    best = choice(case, profile, sweep(case, profile))
    settings: Settings = {
        "profile": "calibrated" if profile.calibrated else "paper",
        "strength": best.run.strength,
        "rounds": profile.rounds,
        "local_steps": profile.local_steps,
        "blend": profile.blend,
        "aggregation": profile.aggregation,
    }
    note = "Only the outputs changed. The data still shapes the features until a retraining."
    candidate = Candidate(best.run.draft, settings, [note], diagnostics=best.run.conflict())
    for request in case.requests:
        candidate.evidence[request.number] = [
            best.checks[m.name] for m in case.only(request).members
        ]
    case.close_entries(candidate)
    return candidate


FEDDAM = feddam(CALIBRATED)
