"""The method from end to end: the sweep, and what its choice puts on the receipt."""

from functools import partial

from coordinator.audit import class_accuracy, utility
from coordinator.audit.decision import Policy
from coordinator.training.environment import Environment
from coordinator.unlearning.feddam.profiles import CALIBRATED, Profile
from coordinator.unlearning.feddam.sweep import FORGET_LOSS, Outcome, choose, sweep
from coordinator.unlearning.method import Candidate, Job, Method, absence, call_fleet, close_entries
from protocol.receipts.statement import Scope, Settings

_REQUIRED: dict[Scope, tuple[str, ...]] = {
    "class": (class_accuracy.NAME, utility.NAME),
    "rows": (FORGET_LOSS, utility.NAME),
    "device": (FORGET_LOSS, utility.NAME),
}


def feddam(profile: Profile) -> Method:
    return Method(
        "feddam",
        "The model's last layer was overwritten, so that it no longer gives these answers.",
        Policy("suppressed", _REQUIRED),
        partial(_run, profile),
        absence,
        default_for=("class",),  # it would take a leaving device's updates on trust
        needs_device=True,
    )


def choice(job: Job, profile: Profile, outcomes: list[Outcome]) -> Outcome:
    return choose(outcomes, slack=0 if job.devices else profile.tie_slack)


def _run(profile: Profile, job: Job, env: Environment) -> Candidate:
    call_fleet(job, env)
    best = choice(job, profile, sweep(job, env, profile))
    settings: Settings = {
        "profile": profile.name,
        "strength": best.run.strength,
        "rounds": profile.rounds,
        "local_steps": profile.local_steps,
        "blend": profile.blend,
        "aggregation": profile.aggregation,
    }
    note = "Only the outputs changed. The data still shapes the features until a retraining."
    candidate = Candidate(best.run.draft, settings, [note], diagnostics=best.run.conflict())
    for request in job.requests:
        named = request.subjects if request.asked.of_devices else []
        candidate.evidence[request.number] = [best.checks[name] for name in named]
    close_entries(job, env, candidate)
    return candidate


FEDDAM = feddam(CALIBRATED)
