"""Does the model still name a forgotten class, where do its rows go, and what is left of it?"""

import warnings

import numpy as np

from coordinator.audit.evidence import Evidence
from coordinator.store.own_rows import OwnRows
from coordinator.training.metrics import Predictions
from edge_sdk.common.learning.aux_head import Frozen
from edge_sdk.common.learning.membership import familiarity
from edge_sdk.common.learning.runtime import runtime_for, runtime_of
from edge_sdk.common.learning.training import Examples
from protocol.model.manifest import Classes, Model
from protocol.receipts.statement import Check, Verdict
from protocol.wire.steps import Familiarity

NAME = "forget accuracy"


def tolerance(classes: Classes) -> float:
    """In percent, as in the FedDAM paper."""
    return 6.0 if len(classes.names) >= 100 else 1.0


def why_inconclusive(before: Model, label: int, evidence: Evidence) -> str | None:
    """If the model would pass as it is, passing shows nothing."""
    if label not in evidence.validation.labels:
        return "the coordinator has no validation row of the class"
    known = _predictions(before, before.classes, label, evidence).accuracy()
    if known <= tolerance(before.classes):
        return f"the model names only {known:.1f}% of the class's rows as it is"
    return None


def class_accuracy_check(before: Model, after: Model, label: int, evidence: Evidence) -> Check:
    """Measured without the new mask, behind which it could never fail."""
    if label not in evidence.validation.labels:
        return Check(NAME, "inconclusive", "The coordinator has no validation row of this class.")
    old, new = (
        _predictions(m, before.classes, label, evidence).accuracy() for m in (before, after)
    )
    deployed = _predictions(after, after.classes, label, evidence, after.description.threshold)
    shares = 100 * np.bincount(deployed.predicted, deployed.copies) / deployed.copies.sum()
    figures = {
        "accuracy_before": old,
        "accuracy_after": new,
        "called_benign": deployed.called_benign(),
        **{f"called:{after.classes.names[i]}": shares[i] for i in np.flatnonzero(shares >= 1)},
    }
    most = tolerance(after.classes)
    verdict: Verdict = "failed" if new > most else "passed" if old > most else "inconclusive"
    summary = (
        f"Without the mask, accuracy on the class went from {old:.1f}% to {new:.1f}%"
        + (", so it was not known before" if verdict == "inconclusive" else "")
        + f". Its rows are now mostly called {after.classes.names[shares.argmax()]}"
        + (f", and {deployed.called_benign():.1f}% of them benign" if after.classes.benign else "")
        + "."
    )
    if after.graphs.features and (left := _what_is_left(before, after, label, evidence)):
        figures |= left
        summary += f" A linear probe on the features still names {left['probe_accuracy']:.1f}%."
    return Check(NAME, verdict, summary, {key: round(float(x), 2) for key, x in figures.items()})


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


def _of_class(rows: OwnRows, label: int, model: Model) -> Examples:
    examples = rows.examples(model.encoder)
    return examples[examples.labels == label]


def _predictions(
    model: Model, classes: Classes, label: int, evidence: Evidence, threshold: float | None = None
) -> Predictions:
    rows = _of_class(evidence.validation, label, model)
    return Predictions.of(runtime_of(model), model.weights, rows, classes, threshold)


def _what_is_left(before: Model, after: Model, label: int, evidence: Evidence) -> dict[str, float]:
    """The class's seed rows were trained on, and its validation rows were not."""
    seed, validation = evidence.seed, evidence.validation
    if label not in seed.labels or len(set(seed.labels)) < 2:
        return {}

    def familiar(model: Model) -> Familiarity:
        members = _of_class(seed, label, model)
        rows = Examples.concatenate([members, _of_class(validation, label, model)])
        return familiarity(_frozen(model, rows).logits, rows.labels, len(members))

    taught, asked = (
        _frozen(after, rows).examples
        for rows in (seed.examples(after.encoder), _of_class(validation, label, after))
    )
    return {
        "probe_accuracy": _probe(taught, asked),
        **familiarity_figures(familiar(before), familiar(after)),
    }


def _probe(taught: Examples, asked: Examples) -> float:
    """The accuracy of a new head, fitted by someone who has labelled rows of every class."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    probe = make_pipeline(StandardScaler(), LogisticRegression(class_weight="balanced"))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # a rough fit is a lower bound too
        probe.fit(taught.inputs, taught.labels)
    return 100 * float(probe.score(asked.inputs, asked.labels, asked.copies))


def _frozen(model: Model, rows: Examples) -> Frozen:
    return Frozen.of(runtime_for(model.graphs), model.weights, rows)
