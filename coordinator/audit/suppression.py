"""Does the model still name a forgotten class, where do its rows go, and what is left of it?"""

import warnings

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from coordinator.learning.metrics import Answers
from coordinator.removal.case import Case
from edge_sdk.aux_head import Frozen
from edge_sdk.membership import familiarity
from edge_sdk.runtime import runtime_for
from edge_sdk.training import Examples
from protocol.encoder import Encoder
from protocol.model import Classes, Model
from protocol.statement import Check
from protocol.steps import Familiarity

NAME = "forget accuracy"


def tolerance(classes: Classes) -> float:
    """In percent, as in the FedDAM paper."""
    return 6.0 if len(classes.names) >= 100 else 1.0


def forget_rows(case: Case, encoder: Encoder) -> Examples:
    rows = case.context.store.own_rows.examples("validation", encoder)
    return rows[rows.labels == case.forget_class]


def suppression_check(case: Case, after: Model) -> Check:
    """Measured without the new mask, behind which it could never fail."""
    if not len(forget_rows(case, after.encoder)):
        return Check(NAME, "inconclusive", "The coordinator has no validation row of this class.")

    def answers(model: Model, classes: Classes, threshold: float | None = None) -> Answers:
        rows = forget_rows(case, model.encoder)
        return Answers.of(runtime_for(model.graphs), model.weights, rows, classes, threshold)

    old, new = (answers(model, case.before.classes).accuracy() for model in (case.before, after))
    deployed = answers(after, after.classes, after.description.threshold)
    shares = 100 * np.bincount(deployed.predicted, deployed.copies) / deployed.copies.sum()
    figures = {
        "accuracy_before": old,
        "accuracy_after": new,
        "called_benign": deployed.called_benign(),
        **{f"called:{after.classes.names[i]}": shares[i] for i in np.flatnonzero(shares >= 1)},
    }
    summary = (
        f"Without the mask, accuracy on the class went from {old:.1f}% to {new:.1f}%. Its rows "
        f"are now mostly called {after.classes.names[shares.argmax()]}"
        + f", and {deployed.called_benign():.1f}% of them benign" * bool(after.classes.benign)
        + "."
    )
    if not case.context.store.config.exact and (left := _what_is_left(case, after)):
        figures |= left
        summary += f" A linear probe on the features still names {left['probe_accuracy']:.1f}%."
    return Check(
        NAME,
        "passed" if new <= tolerance(after.classes) else "failed",
        summary,
        {key: round(float(value), 2) for key, value in figures.items()},
    )


def familiarity_figures(before: Familiarity, after: Familiarity) -> dict[str, float]:
    return {
        f"{name}_{moment}": round(value, 4)
        for moment, found in (("before", before), ("after", after))
        for name, value in (
            ("loss", found.loss),
            ("membership_auc", 100 * found.auc),
            ("membership_true_positives", 100 * found.true_positives),
        )
    }


def _what_is_left(case: Case, after: Model) -> dict[str, float]:
    """The class's seed rows were trained on, and its validation rows were not."""
    seed = case.context.store.own_rows["seed"]
    if case.forget_class not in seed.labels:
        return {}

    def familiar(model: Model) -> Familiarity:
        rows = seed.examples(model.encoder)
        members = rows[rows.labels == case.forget_class]
        rows = Examples.concatenate([members, forget_rows(case, model.encoder)])
        return familiarity(_frozen(model, rows).logits, rows.labels, len(members))

    taught, asked = (
        _frozen(after, rows).examples
        for rows in (seed.examples(after.encoder), forget_rows(case, after.encoder))
    )
    return {
        "probe_accuracy": _probe(taught, asked),
        **familiarity_figures(familiar(case.before), familiar(after)),
    }


def _probe(taught: Examples, asked: Examples) -> float:
    """The accuracy of a new head, fitted by someone who has labelled rows of every class."""
    probe = make_pipeline(StandardScaler(), LogisticRegression(class_weight="balanced"))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # a rough fit is a lower bound too
        probe.fit(taught.inputs, taught.labels)
    return 100 * float(probe.score(asked.inputs, asked.labels, asked.copies))


def _frozen(model: Model, rows: Examples) -> Frozen:
    return Frozen.of(runtime_for(model.graphs), model.weights, rows)
