"""Run FedDAM at each overwrite strength, and choose the run to keep."""

from dataclasses import dataclass

from coordinator.audit import class_accuracy
from coordinator.training.environment import Environment
from coordinator.training.metrics import Predictions
from coordinator.unlearning.feddam.profiles import Profile
from coordinator.unlearning.feddam.rounds import Run, select, targets
from coordinator.unlearning.method import Job
from edge_sdk.common.learning.aux_head import Frozen
from protocol.errors import Unmet
from protocol.model.tensors import Tensor
from protocol.receipts.statement import Check, Verdict
from protocol.wire.steps import Appraisal, Appraise

FORGET_LOSS = "forget loss"
_COSTLY = 0.5  # points of accuracy


@dataclass(frozen=True)
class Outcome:
    run: Run
    retain_accuracy: float
    shortfall: str  # why it does not count as forgetting, or empty
    checks: dict[str, Check]  # by the device that made them
    is_narrow: bool = False  # so that the audit, on other rows, may well find otherwise


def sweep(job: Job, env: Environment, profile: Profile) -> list[Outcome]:
    """Every strength meets the same devices and batches, so that they differ by strength alone."""
    model, outcomes = env.model, list[Outcome]()
    schedule = [(select(job, env, profile), env.seed()) for _ in range(profile.rounds)]
    # Not the validation rows, which are to audit the choice.
    rows = env.seed_rows(model.encoder, with_excluded=True)
    seed_rows = Frozen.of(env.engine, model.weights, rows)
    strengths = profile.row_strengths if job.devices else profile.class_strengths

    def try_at(strength: float) -> None:
        run = Run.start(job, env, profile, strength)
        for done, (devices, seed) in enumerate(schedule):
            share = (len(outcomes) + done / len(schedule)) / len(strengths)
            env.progress(f"overwrite strength {strength:g}", share)
            run.play_round(devices, seed)
        outcomes.append(_judge(run, seed_rows))

    for strength in strengths:
        try_at(strength)
    # On a network with large features, even the weakest may be more than the class needs.
    if profile.gentler_retry and not job.devices and not outcomes[0].shortfall:
        before = Predictions.from_logits(seed_rows.logits, seed_rows.examples, model.classes)
        if max(o.retain_accuracy for o in outcomes) < _retained(env, before) - _COSTLY:
            try_at(round(strengths[0] / 3, 3))
    return outcomes


def choose(outcomes: list[Outcome], *, slack: float) -> Outcome:
    """Of those that forget, the one that retains most.

    Ties within `slack` go to the stronger: later training wears a weak one off.
    """
    forgetful = [outcome for outcome in outcomes if not outcome.shortfall]
    if not forgetful:
        raise Unmet(f"no overwrite strength sufficed. At the last: {outcomes[-1].shortfall}")
    forgetful = [outcome for outcome in forgetful if not outcome.is_narrow] or forgetful
    enough = max(outcome.retain_accuracy for outcome in forgetful) - slack
    return max((o for o in forgetful if o.retain_accuracy >= enough), key=lambda o: o.run.strength)


def loss_check(appraisal: Appraisal, profile: Profile) -> Check:
    """Calibrated, the rows must come to fit no better than unseen ones did."""
    before, after = appraisal.before, appraisal.after
    bound = profile.loss_bound or before.held_out_loss
    verdict: Verdict = (
        "inconclusive" if before.loss >= bound else "passed" if after.loss >= bound else "failed"
    )
    summary = (
        f"As the device reports it, the rows' loss went from {before.loss:.2f} to "
        f"{after.loss:.2f}; it has to cross {bound:.2f}."
    )
    figures = {"bound": round(bound, 4), **class_accuracy.familiarity_figures(before, after)}
    return Check(FORGET_LOSS, verdict, summary, figures)


def _retained(env: Environment, predictions: Predictions) -> float:
    staying = env.model.classes.masking(env.excluded_classes()).live
    return predictions.among(staying).accuracy()


def _judge(run: Run, seed_rows: Frozen) -> Outcome:
    job, env, classes = run.job, run.env, run.env.model.classes
    logits = seed_rows.blended(run.head, run.profile.blend)
    predictions = Predictions.from_logits(logits, seed_rows.examples, classes)
    retained = _retained(env, predictions)
    if job.label is not None:
        accuracy = predictions.among([job.label]).accuracy()
        remembered = accuracy > class_accuracy.tolerance(classes)
        shortfall = f"Accuracy on the class is {accuracy:.1f}%." if remembered else ""
        is_narrow = accuracy > (1 - run.profile.headroom) * class_accuracy.tolerance(classes)
        return Outcome(run, retained, shortfall, {}, is_narrow)
    head = Tensor.encode(run.head, "float16")
    steps = {name: Appraise(head, run.profile.blend, what) for name, what in targets(job).items()}
    appraisals = env.ask_all(steps, Appraisal)
    checks = {name: loss_check(found, run.profile) for name, found in appraisals.items()}
    shortfall = " ".join(check.summary for check in checks.values() if check.verdict != "passed")
    return Outcome(run, retained, shortfall, checks)
