"""The score above which a flow is an alert, fitted to the operator's false-alarm budget."""

import math

import numpy as np

from coordinator.state.store import Store
from edge_sdk.detection import attack_scores, live_probabilities
from edge_sdk.runtime import runtime_for
from edge_sdk.training import Examples
from protocol.arrays import Floats
from protocol.encoder import Encoder
from protocol.errors import RescindError
from protocol.model import Classes, Graphs


def threshold(
    store: Store, graphs: Graphs, encoder: Encoder, weights: Floats, classes: Classes
) -> float | None:
    """A split-conformal quantile: new flows like the validation rows keep the budget on average."""
    budget = store.alarm_budget
    if budget is None or not len(rows := _benign_rows(store, encoder, classes)):
        return None
    logits, _ = runtime_for(graphs).predict(weights, rows.inputs)
    scores = attack_scores(live_probabilities(logits, classes), classes)
    level = min(1.0, (1 - budget / 100) * (len(rows) + 1) / len(rows))
    return float(np.quantile(scores, level, weights=rows.copies, method="inverted_cdf"))


def check_budget(store: Store, percent: float) -> None:
    if not 1e-6 <= percent < 100:
        raise RescindError(f"a false-alarm budget is a percentage between 0 and 100, not {percent}")
    held = len(_benign_rows(store, store.model.encoder, store.model.classes))
    if held < (needed := max(1, math.ceil(100 / percent) - 1)):
        raise RescindError(
            f"a budget of {percent:g}% takes {needed:,} distinct benign validation rows, and there "
            f"are {held:,}; raise it, or give more with `rescind data add`"
        )


def _benign_rows(store: Store, encoder: Encoder, classes: Classes) -> Examples:
    rows = store.own_rows.examples("validation", encoder).without(classes.masked)
    return rows[np.isin(rows.labels, classes.benign)]
