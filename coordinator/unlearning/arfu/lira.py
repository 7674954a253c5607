"""MRIVA's post hoc audit: offline LiRA, which the device runs, since only it has the rows."""

from functools import partial

import numpy as np

from coordinator.models.neural.base import network_of
from coordinator.models.neural.network import to_numpy
from coordinator.store.ledger import Balance
from coordinator.training.environment import Environment
from coordinator.unlearning.arfu import kernels
from edge_sdk.common.learning.training import Examples
from protocol.crypto.keys import sha256
from protocol.model.tensors import Tensor
from protocol.receipts.statement import Check, Verdict
from protocol.wire.steps import Exposure

MEMBERSHIP = "membership"
_SHADOW_STEPS = 40
_STANDARD_ERRORS = 2.0


def shadow_models(env: Environment, count: int) -> list[Tensor]:
    """The base, fine-tuned on random halves of the coordinator's rows: no device shaped them."""
    base = env.ledger.base
    key = sha256(base.amount), count, *env.excluded_classes()
    return env.cached("shadows", key, lambda: _train_shadows(env, base, count))


def _train_shadows(env: Environment, base: Balance, count: int) -> list[Tensor]:
    rows = Examples.concatenate([env.seed_rows(base.encoder), env.validation_rows(base.encoder)])
    halves = [env.random.permutation(len(rows))[: len(rows) // 2] for _ in range(count)]
    shape, network = (_SHADOW_STEPS, env.engine.graphs.batch), network_of(env)
    draws = np.stack(
        [half[rows[half].draw(env.random, *shape, tilt=0.5)] for half in halves], axis=1
    )
    start, inputs, labels, drawn = network.tensors(base.weights, rows.inputs, rows.labels, draws)
    progress = partial(env.progress, "training shadow models")
    stack = kernels.train_shadows(network, start, inputs, labels, drawn, progress)
    return [Tensor.encode(weights, "int8") for weights in to_numpy(stack)]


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
