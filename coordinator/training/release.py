"""Turn a draft into a signed model with its alert threshold, and put both in service."""

import math
from functools import partial

import numpy as np

from coordinator.store.folder import Store
from coordinator.store.ledger import HOUSE, Draft
from coordinator.store.records import ModelSpec, Release, now
from coordinator.training.metrics import Predictions
from edge_sdk.common.learning.inference import attack_scores, live_probabilities
from edge_sdk.common.learning.runtime import runtime_of
from edge_sdk.common.learning.training import MOST_IN_MEMORY, Examples
from protocol.crypto.merkle import Tree
from protocol.errors import InvalidInput
from protocol.model.encoder import Encoder
from protocol.model.manifest import Classes, Graphs, Model, Version
from protocol.model.tensors import Tensor
from protocol.receipts.inputs import OWN_ROWS, Listing, own_digest
from protocol.receipts.log import ModelReleased, Solve

_STATED_ROWS = 1000


def sign(
    store: Store,
    draft: Draft,
    classes: Classes,
    graphs: Graphs,
    version: Version,
    network: str = "",
) -> Model:
    weights = Tensor.encode(draft.weights, "float16")
    signed = partial(
        Model.release,
        store.identity,
        fleet=store.config.fleet.id,
        version=version,
        network=network or store.network,
        classes=classes,
        graphs=graphs,
        encoder=draft.encoder,
        weights=weights,
        budget=store.alarm_budget,
    )
    model = signed()
    return model if store.alarm_budget is None else signed(threshold=_threshold(store, model))


def successor(store: Store, draft: Draft, classes: Classes, spec: ModelSpec | None = None) -> Model:
    """The exact bytes that devices would get, so that audits judge those."""
    epoch, sequence = store.model.version
    graphs, network = (spec.graphs, spec.network) if spec else (store.model.graphs, "")
    return sign(store, draft, classes, graphs, Version(epoch, sequence + 1), network)


def validation_predictions(
    store: Store, model: Model, classes: Classes, most: float = math.inf
) -> Predictions:
    """With `classes` in place of the model's own mask, on the rows of its live classes."""
    rows = store.own_rows.examples("validation", model.encoder).without(classes.masked)
    if len(rows) > most:
        rows = rows[np.linspace(0, len(rows) - 1, int(most), dtype=np.int64)]
    threshold = model.description.threshold
    return Predictions.of(runtime_of(model), model.weights, rows, classes, threshold)


def _stated(store: Store, model: Model) -> Predictions:
    """For the figures of a release. They decide nothing, so a slow model's rest on a sample."""
    most = _STATED_ROWS if model.graphs.portion else math.inf
    return validation_predictions(store, model, model.classes, most)


def put_in_service(
    store: Store, draft: Draft, model: Model, cause: str, *, undoable: bool = False
) -> ModelReleased:
    answers = _stated(store, model)
    with store.database.transaction():
        store.ledger.commit(draft, undoable=undoable)
        store.left_out |= draft.left_out
        store.end_hold("discarded", f"model {model.version} was released in its place")
        return _release(store, model, cause, answers)


def reissue(store: Store, model: Model, cause: str) -> ModelReleased:
    """The model in service under its next version. The ledger stays, and so a held model may."""
    with store.database.transaction():
        store.ledger.forget_earlier()
        return _release(store, model, cause, _stated(store, model))


def _release(store: Store, model: Model, cause: str, answers: Predictions) -> ModelReleased:
    figures = answers.macro_f1(), answers.false_alarms(), answers.detected(), answers.recalls()
    parent = None if store.releases.next_number() == 1 else store.model.digest
    entry = ModelReleased(model.version, model.digest, parent, _list_inputs(store))
    store.put_in_service(model, Release(entry, cause, now(), *figures, len(answers.labels)))
    return entry


def _list_inputs(store: Store) -> Solve | None:
    """Of the ledger as it stands, if that is a forest's."""
    draft, listings = store.ledger.draft(), list[Listing]()
    if (solved := draft.solved) is None:
        store.log.listings = []
        return None
    inputs, asked = store.ledger.inputs(), store.log.asked
    for member in store.members_in_brief.values():
        name, key = member.pseudonym, member.keys.signing if member.keys else b""
        if (held := inputs.get(name)) and name not in solved.paused:
            listings.append(
                Listing(name, key, asked[name], held.serial, held.digest, held.key != key)
            )
        elif key:
            listings.append(Listing(name, key, asked.get(name, 0)))
    if own := store.ledger.statistics_of(draft, HOUSE):
        listings.append(Listing(OWN_ROWS, digest=own_digest(own.packed, own.salt)))
    listings.sort(key=lambda listing: listing.device)  # or their order would follow the names
    store.log.listings, head = listings, solved.head
    root = Tree([listing.leaf for listing in listings]).root
    return Solve(
        root, head.ridge, head.tilt, MOST_IN_MEMORY, solved.classes, tuple(solved.excluded)
    )


def _threshold(store: Store, model: Model) -> float | None:
    """The alert score that keeps the false-alarm budget on average: a split-conformal quantile."""
    budget, fitted, classes = store.alarm_budget, store.site_thresholds, model.classes
    if fitted is not None:  # a release that asks no site keeps the present one
        return fitted.get(model.scoring_digest, store.model.description.threshold)
    if budget is None or not len(rows := _benign_rows(store, model.encoder, classes)):
        return None
    logits, _ = runtime_of(model).predict(model.weights, rows.inputs)
    scores = attack_scores(live_probabilities(logits, classes), classes)
    level = min(1.0, (1 - budget / 100) * (len(rows) + 1) / len(rows))
    return float(np.quantile(scores, level, weights=rows.copies, method="inverted_cdf"))


def rows_needed(percent: float) -> int:
    """Distinct benign ones, for a budget to be kept on."""
    if not 1e-6 <= percent < 100:
        raise InvalidInput(f"a false-alarm budget is a percentage between 0 and 100, not {percent}")
    return max(1, math.ceil(100 / percent) - 1)


def own_benign_rows(store: Store) -> int:
    return len(_benign_rows(store, store.model.encoder, store.model.classes))


def _benign_rows(store: Store, encoder: Encoder, classes: Classes) -> Examples:
    rows = store.own_rows.examples("validation", encoder).without(classes.masked)
    return rows[np.isin(rows.labels, classes.benign)]
