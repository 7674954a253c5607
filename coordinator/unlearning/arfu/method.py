"""What `arfu` must pass, and when it cannot start. Only running it loads torch."""

from functools import partial

from coordinator.audit.decision import Policy
from coordinator.training.environment import Environment
from coordinator.unlearning.arfu.belief import BELIEF, belief_check
from coordinator.unlearning.arfu.profiles import CALIBRATED, Profile
from coordinator.unlearning.method import Candidate, Job, Method, absence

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
    from coordinator.models.neural.catalogue import TRANSFORMERS

    if env.model.description.network not in TRANSFORMERS:
        return "the model has no attention heads"
    return absence(job, env)


def _run(profile: Profile, job: Job, env: Environment) -> Candidate:
    from coordinator.unlearning.arfu.withdrawals import Withdrawals

    return Withdrawals(job, env, profile).run()


ARFU = arfu(CALIBRATED)
