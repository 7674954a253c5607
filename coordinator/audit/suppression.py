"""Does the model still name a forgotten class, and where do its flows go now?"""

import numpy as np

from coordinator.learning.metrics import Answers
from coordinator.removal.case import Case
from edge_sdk.runtime import runtime_for
from edge_sdk.training import Examples
from protocol.encoder import Encoder
from protocol.model import Classes, Model
from protocol.statement import Check

NAME = "forget accuracy"


def tolerance(classes: Classes) -> float:
    """In percent, as in the FedDAM paper."""
    return 6.0 if len(classes.names) >= 100 else 1.0


def forget_rows(case: Case, encoder: Encoder) -> Examples:
    rows = case.context.store.own_rows["validation"].examples(encoder)
    return rows[rows.labels == case.forget_class]


def suppression_check(case: Case, after: Model) -> Check:
    """Measured without the new mask, behind which it could never fail."""
    if not len(forget_rows(case, after.encoder)):
        return Check(NAME, "inconclusive", "The coordinator has no validation row of this class.")

    def answers(model: Model, classes: Classes) -> Answers:
        rows = forget_rows(case, model.encoder)
        return Answers.of(runtime_for(model.graphs), model.weights, rows, classes)

    old, new = (answers(model, case.before.classes).accuracy() for model in (case.before, after))
    deployed = answers(after, after.classes)
    shares = 100 * np.bincount(deployed.predicted, deployed.copies) / deployed.copies.sum()
    figures = {
        "accuracy_before": old,
        "accuracy_after": new,
        "called_benign": deployed.called_benign(),
        **{f"called:{after.classes.names[i]}": shares[i] for i in np.flatnonzero(shares >= 1)},
    }
    return Check(
        NAME,
        "passed" if new <= tolerance(after.classes) else "failed",
        f"Without the mask, accuracy on the class went from {old:.1f}% to {new:.1f}%. Its flows "
        f"are now mostly called {after.classes.names[shares.argmax()]}, and "
        f"{deployed.called_benign():.1f}% of them benign.",
        {key: round(float(value), 2) for key, value in figures.items()},
    )
