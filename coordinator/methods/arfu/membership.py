"""The post hoc membership audit. The device runs the attack, since only it has the rows."""

import numpy as np

from coordinator.learning.context import Context
from coordinator.methods.arfu import kernels
from coordinator.networks.network import to_numpy
from edge_sdk.training import Examples
from protocol.keys import framed, sha256
from protocol.statement import Check, Verdict
from protocol.steps import Exposure
from protocol.tensors import Tensor

MEMBERSHIP = "membership"
_SHADOW_STEPS = 40
_STANDARD_ERRORS = 2.0


def shadow_models(context: Context, count: int) -> list[Tensor]:
    """The base, fine-tuned on random halves of the coordinator's rows: no device shaped them."""
    ledger, random, network = context.store.ledger, context.random, context.network
    base = ledger.draft_from(ledger.base)
    key = sha256(framed(base.weights.tobytes(), str((count, context.store.excluded_classes()))))
    if key not in context.shadows:
        rows = Examples.concatenate(
            [context.seed_rows(base.encoder), context.validation_rows(base.encoder)]
        )
        halves = [random.permutation(len(rows))[: len(rows) // 2] for _ in range(count)]
        shape = _SHADOW_STEPS, context.engine.graphs.batch
        draws = np.stack(
            [half[rows[half].draw(random, *shape, tilt=0.5)] for half in halves], axis=1
        )
        start, inputs, labels, drawn = network.tensors(
            base.weights, rows.inputs, rows.labels, draws
        )
        stack = kernels.train_shadows(
            network,
            start,
            inputs,
            labels,
            drawn,
            lambda share: context.progress("training shadow models", share),
        )
        context.shadows = {key: [Tensor.encode(weights, "int8") for weights in to_numpy(stack)]}
    return context.shadows[key]


def is_exposed(exposure: Exposure) -> bool:
    return exposure.before - 0.5 > _STANDARD_ERRORS * exposure.error


def membership_check(exposure: Exposure) -> Check:
    """Rows that stand out for being too unlikely are given away just as much."""
    before, after, error = (100 * x for x in (exposure.before, exposure.after, exposure.error))
    hidden = abs(after - 50) <= _STANDARD_ERRORS * error
    verdict: Verdict = (
        "inconclusive" if not is_exposed(exposure) else "passed" if hidden else "failed"
    )
    summary = (
        f"As the device reports it, an attack's AUC went from {before:.1f} to {after:.1f}; "
        f"guessing gives 50 ± {_STANDARD_ERRORS * error:.1f}."
    )
    figures = {"auc_before": before, "auc_after": after, "standard_error": error}
    return Check(MEMBERSHIP, verdict, summary, {key: round(x, 2) for key, x in figures.items()})
