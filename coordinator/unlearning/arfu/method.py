"""What `arfu` must pass, and when it cannot start. Only running it loads torch."""

from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

from coordinator.audit.decision import Policy
from coordinator.training.environment import Environment
from coordinator.unlearning.arfu.profiles import CALIBRATED, Profile
from coordinator.unlearning.judging import stands_for_fleet
from coordinator.unlearning.method import Candidate, Job, Method, absence
from protocol.receipts.statement import Check

BELIEF = "belief"
_LEAST_BELIEF, _MOST_CONFLICT = 0.8, 0.5
_AUC_SCALE, _F1_SCALE = 25.0, 10.0  # the distances at which a score reaches zero
_RELIABILITY = {"membership": 0.8, "canaries": 0.8, "utility": 0.5}
TRAJECTORY = "trajectory"
_REQUIRED = {"checks": (TRAJECTORY, "utility", "canaries"), "belief": (TRAJECTORY, BELIEF)}


def arfu(profile: Profile) -> Method:
    required = _REQUIRED[profile.deploys_on] if profile.verification else ()
    return Method(
        "arfu",
        "The device helped to undo its own training, and each of its steps was checked.",
        Policy("approximate", {"device": required, "rows": required}, fuse=belief_check),
        partial(_run, profile),
        _obstacle,
        default_for=("withdrawal",),
        needs_device=True,
        needs_withdrawal=True,
    )


def _obstacle(job: Job, env: Environment) -> str | None:
    from coordinator.models.neural.network import TRANSFORMERS

    if env.model.description.network not in TRANSFORMERS:
        return "the model has no attention heads"
    if reason := absence(job, env):
        return reason
    # Its checks hold the device against those rows, so an honest one would look like a cheat.
    is_chosen = all(request.method == "arfu" for request in job.requests)
    if not env.has_quorum():  # and only then, since each request of a batch comes here
        env.call_quorum()
    if is_chosen or stands_for_fleet(env):
        return None
    return "the coordinator's rows are unlike the sites'"


def _run(profile: Profile, job: Job, env: Environment) -> Candidate:
    from coordinator.unlearning.arfu.withdrawals import Withdrawals

    return Withdrawals(job, env, profile).run()


class Masses(NamedTuple):
    forgotten: float
    remembered: float
    unknown: float
    conflict: float


def combine(evidence: Iterable[tuple[float, float]]) -> Masses:
    """Dempster's rule over (score, reliability) pairs."""
    forgotten, remembered, unknown = 0.0, 0.0, 1.0
    for score, reliability in evidence:
        yes, no, unsure = reliability * score, reliability * (1 - score), 1 - reliability
        forgotten = forgotten * (yes + unsure) + unknown * yes
        remembered = remembered * (no + unsure) + unknown * no
        unknown *= unsure
    agreed = forgotten + remembered + unknown
    return Masses(forgotten / agreed, remembered / agreed, unknown / agreed, 1 - agreed)


def belief_check(checks: list[Check]) -> Check:
    """MRIVA's deployment decision: Dempster-Shafer fusion of the checks into one belief."""
    scored = [check for check in checks if check.name in _RELIABILITY and check.figures]
    masses = combine((min(1, max(0, _score(check))), _RELIABILITY[check.name]) for check in scored)
    convinced = masses.forgotten >= _LEAST_BELIEF and masses.conflict < _MOST_CONFLICT
    summary = f"Fused belief is {masses.forgotten:.2f}, with conflict {masses.conflict:.2f}."
    figures = {key: round(value, 3) for key, value in masses._asdict().items()}
    return Check(BELIEF, "passed" if convinced else "failed", summary, figures)


def _score(check: Check) -> float:
    figures = check.figures
    if check.name == "membership":
        return 1 - abs(figures["auc_after"] - 50) / _AUC_SCALE
    if check.name == "canaries":
        return 1 - abs(figures["z_after"]) / max(figures["z_before"], 1)
    return 1 - (figures["macro_f1_before"] - figures["macro_f1_after"]) / _F1_SCALE


ARFU = arfu(CALIBRATED)
