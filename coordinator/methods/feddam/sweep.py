"""Run FedDAM at each overwrite strength, and choose the run to keep."""

from dataclasses import dataclass

from coordinator.audit import suppression
from coordinator.learning.exchange import ask_all
from coordinator.learning.metrics import Answers
from coordinator.methods.feddam.profiles import Profile
from coordinator.methods.feddam.rounds import Run, select, targets
from coordinator.removal.case import Case
from edge_sdk.aux_head import Frozen
from protocol.errors import RescindError
from protocol.statement import Check, Verdict
from protocol.steps import Appraisal, Appraise
from protocol.tensors import Tensor

FORGET_LOSS = "forget loss"
_PAPER_LOSS = 1.5
_ACCURACY_SLACK = 0.25  # in points
_COSTLY = 0.5  # points of accuracy


@dataclass(frozen=True)
class Outcome:
    run: Run
    retain_accuracy: float
    shortfall: str  # why it does not count as forgetting, or empty
    checks: dict[str, Check]  # by the device that made them


def sweep(case: Case, profile: Profile) -> list[Outcome]:
    """Every strength meets the same devices and batches, so that they differ by strength alone."""
    context, outcomes = case.context, list[Outcome]()
    schedule = [(select(case, profile), context.seed()) for _ in range(profile.rounds)]
    # Not the validation rows, which are to audit the choice.
    rows = context.store.own_rows.examples("seed", case.before.encoder)
    seed_rows = Frozen.of(context.engine, case.before.weights, rows)
    strengths = profile.row_strengths if case.members else profile.class_strengths

    def try_at(strength: float) -> None:
        run = Run.start(case, profile, strength)
        for done, (members, seed) in enumerate(schedule):
            share = (len(outcomes) + done / len(schedule)) / len(strengths)
            context.progress(f"overwrite strength {strength:g}", share)
            run.play_round(members, seed)
        outcomes.append(_judge(run, seed_rows))

    for strength in strengths:
        try_at(strength)
    # On a network with large features, even the weakest may be more than the class needs.
    if profile.calibrated and not case.members and not outcomes[0].shortfall:
        before = Answers.from_logits(seed_rows.logits, seed_rows.examples, case.before.classes)
        if max(o.retain_accuracy for o in outcomes) < _retained(case, before) - _COSTLY:
            try_at(round(strengths[0] / 3, 3))
    return outcomes


def choose(outcomes: list[Outcome], *, lasting: bool) -> Outcome:
    """Of those that forget, the one that retains most.

    With `lasting`, near ties go to the stronger: later training wears a weak one off.
    """
    forgetful = [outcome for outcome in outcomes if not outcome.shortfall]
    if not forgetful:
        raise RescindError(f"no overwrite strength sufficed. At the last: {outcomes[-1].shortfall}")
    enough = max(outcome.retain_accuracy for outcome in forgetful) - _ACCURACY_SLACK * lasting
    return max((o for o in forgetful if o.retain_accuracy >= enough), key=lambda o: o.run.strength)


def loss_check(appraisal: Appraisal, profile: Profile) -> Check:
    """Calibrated, the rows must come to fit no better than unseen ones did."""
    before, after = appraisal.before, appraisal.after
    bound = before.held_out_loss if profile.calibrated else _PAPER_LOSS
    verdict: Verdict = (
        "inconclusive" if before.loss >= bound else "passed" if after.loss >= bound else "failed"
    )
    summary = (
        f"As the device reports it, the rows' loss went from {before.loss:.2f} to "
        f"{after.loss:.2f}; it has to cross {bound:.2f}."
    )
    figures = {"bound": round(bound, 4), **suppression.familiarity_figures(before, after)}
    return Check(FORGET_LOSS, verdict, summary, figures)


def _retained(case: Case, answers: Answers) -> float:
    staying = case.before.classes.masking(case.context.store.excluded_classes()).live
    return answers.among(staying).accuracy()


def _judge(run: Run, seed_rows: Frozen) -> Outcome:
    case, classes = run.case, run.case.before.classes
    logits = seed_rows.blended(run.head, run.profile.blend)
    answers = Answers.from_logits(logits, seed_rows.examples, classes)
    retained = _retained(case, answers)
    if case.forget_class is not None:
        accuracy = answers.among([case.forget_class]).accuracy()
        remembered = accuracy > suppression.tolerance(classes)
        shortfall = f"Accuracy on the class is {accuracy:.1f}%." * remembered
        return Outcome(run, retained, shortfall, {})
    head = Tensor.encode(run.head, "float16")
    steps = {name: Appraise(head, run.profile.blend, what) for name, what in targets(case).items()}
    appraisals = ask_all(case.context, steps, Appraisal)
    checks = {name: loss_check(found, run.profile) for name, found in appraisals.items()}
    shortfall = " ".join(check.summary for check in checks.values() if check.verdict != "passed")
    return Outcome(run, retained, shortfall, checks)
