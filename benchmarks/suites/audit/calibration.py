"""Whether a removal would be deployed, on a few rows, against its real loss on many fresh ones."""

from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import numpy as np

from benchmarks.simulator import Simulator
from benchmarks.workspace import Figures, Workspace, model_of
from coordinator.audit.sites import is_harmed
from coordinator.audit.utility import MARGIN, utility_check
from coordinator.store.ledger import Draft, to_fixed, to_float
from coordinator.store.own_rows import OwnRows
from coordinator.training.metrics import Predictions
from coordinator.training.sites import ask_sites, briefly
from edge_sdk.common.learning.training import Examples
from protocol.arrays import Floats

SIZES = (300, 1000, 3000)  # distinct validation rows
GOOD, BAD = "good", "bad"
DEPLOYED, REFUSED = "deployed", "refused"  # once the sites have had their say too
_SHARES = (0.1, 0.25, 0.5, 1.0)  # of an entry, taken out at once and left unrepaired
_SAMPLES = 2


def measure(space: Workspace, trained: Path, removals: list[Path]) -> Figures:
    """Counts, under `size/kind/verdict`. Each check gets its own draw from the untrained rows."""
    tally, random = Counter[str](), np.random.default_rng(space.seed)
    with closing(Simulator(trained, space.seed)) as fleet:
        model, env = fleet.model, fleet.service.env
        test = OwnRows.of(space.split.test, model.classes.names).examples(model.encoder)
        rows = Examples.concatenate([test, env.validation_rows(model.encoder)])
        real = ((space.attackers[0], model_of(folder).weights) for folder in removals)
        leavers, tried = zip(*real, *_crude_removals(fleet), strict=True)
        before, base, *candidates = (
            Predictions.of(env.engine, weights, rows, model.classes)
            for weights in (model.weights, fleet.store.ledger.base.weights, *tried)
        )
        previews = (env.preview(Draft(to_fixed(w), model.encoder, set())) for w in tried)
        objections = []
        for leaver, preview in zip(leavers, previews, strict=True):
            del (scores := ask_sites(env, preview, briefly(env)))[leaver]  # it has no say
            objections.append(is_harmed(scores, model.classes))
    for after, sites_object in zip(candidates, objections, strict=True):
        for size in SIZES * _SAMPLES:
            drawn = random.permutation(len(rows)) < min(size, len(rows) // 2)
            loss = _real_loss(before[~drawn], after[~drawn]) / MARGIN
            if kind := GOOD if loss < 0.5 else BAD if loss > 1.5 else "":
                verdict = utility_check(before[drawn], after[drawn], base[drawn]).verdict
                tally[f"{size}/{kind}/{verdict}"] += 1
                is_refused = verdict == "failed" or sites_object
                tally[f"{size}/{kind}/{REFUSED if is_refused else DEPLOYED}"] += 1
    return dict(tally)


def _crude_removals(fleet: Simulator) -> Iterator[tuple[str, Floats]]:
    """Real methods rarely lose much, so these supply the losses around the margin."""
    ledger = fleet.store.ledger
    for member in fleet.store.members.values():
        entry = to_float(ledger.take_out(ledger.draft(), member.pseudonym))
        for share in _SHARES:
            yield member.name, fleet.model.weights - np.float32(share) * entry


def _real_loss(before: Predictions, after: Predictions) -> float:
    return max(
        before.macro_f1() - after.macro_f1(),
        before.detected() - after.detected(),
        after.false_alarms() - before.false_alarms(),
    )
