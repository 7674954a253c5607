"""What a site makes of a forest from its own rows. None of it leaves the device.

Its *correction* is a ridge regression of what the fleet's model gets wrong on those rows. It counts
only for flows that are much like them: on any others, benign rows would teach it to pass attacks.
Its *baseline* is the pairs of leaves that its benign rows reach, and tells unfamiliar flows.

Both are fitted when they are first needed after the model or the rows have changed. A file keeps
them for the next command, and goes with every wipe and every new model.
"""

import itertools
import math
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property

import msgspec
import numpy as np
from msgspec import Struct

from edge_sdk.common.learning.inference import attack_scores, decide, live_probabilities, verdicts
from edge_sdk.common.learning.leaves import Leaves, Pairs, ridge, votes, within_trees
from edge_sdk.common.learning.runtime import Votes
from edge_sdk.common.storage.files import write_atomically
from edge_sdk.store.folder import SITE_MODEL_FILE, DeviceStore
from protocol.arrays import Floats, Ints
from protocol.errors import StorageFault
from protocol.model.encoder import Flows
from protocol.model.manifest import SHARPNESS, Model
from protocol.release import RELEASE

DEFAULT_BUDGET = 1.0  # percent of benign flows that may be called unfamiliar
_PENALTY = 20.0
_MOST_NEW = 0.25  # of a flow's pairs of leaves, for the correction to count
_STRANGE = 2 / 3  # of them, where the baseline expects fewer than the share above
_LEAST_BENIGN = 2  # rows in a pair of the baseline, so that one mislabelled flow hides no attack
_MOST_ROWS = 20_000  # distinct benign ones, and as many of all attack classes together
_MOST_HELD_BACK = 10_000  # of a class, that set the limit of unseen pairs


class _Fitted(Struct, frozen=True):
    basis: tuple[str, str, int]  # the release, the model's digest and the store's revision
    correction: bytes  # float32, to be added to the model's weights; empty if it changes nothing
    reach: bytes  # the pairs of leaves of the rows that it was fitted to
    baseline: bytes
    limit: float  # of pairs outside the baseline, past which a flow is unfamiliar
    strange: float  # past which it has hardly anything in common with the baseline


class SiteModel:
    def __init__(self, model: Model, fitted: _Fitted) -> None:
        self._model, self._fitted, self._leaves = model, fitted, _leaves_of_a_tree(model)
        self._baseline = Pairs(fitted.baseline, model.encoder.width, self._leaves)
        self.limit, self.strange = fitted.limit, fitted.strange

    @property
    def can_tell_unfamiliar(self) -> bool:
        return self.limit < self._baseline.per_flow

    @property
    def has_baseline(self) -> bool:
        return min(self.limit, self.strange) < self._baseline.per_flow

    @cached_property
    def weights(self) -> Floats:
        """The model's, with the correction."""
        return np.asarray(self._model.weights + np.frombuffer(self._fitted.correction, "<f4"))

    def is_current(self, store: DeviceStore, model: Model) -> bool:
        return self._fitted.basis == _basis(store, model)

    def changes(self, inputs: Floats, given: Ints) -> dict[int, tuple[int, float]]:
        """By row, the class and attack score where the correction changes the `given` class."""
        if not self._fitted.correction:
            return {}
        classes = self._model.classes
        logits = Votes(len(classes.names)).logits(self.weights, inputs)
        chances = live_probabilities(logits, classes)
        corrected = decide(chances, classes, self._model.description.threshold)
        if not len(places := np.flatnonzero(corrected != given)):
            return {}
        unseen = self._reach.unseen(within_trees(inputs[places], self._leaves))
        places = places[unseen <= _MOST_NEW * self._reach.per_flow]
        scores = attack_scores(chances[places], classes).tolist()
        answers = zip(corrected[places].tolist(), scores, strict=True)
        return dict(zip(places.tolist(), answers, strict=True))

    def verdicts(self, flows: Flows) -> tuple[Ints, Ints]:
        """The model's alone, and with the correction."""
        corrected = (alone := verdicts(self._model, flows)).copy()
        for place, (given, _) in self.changes(self._model.encoder.encode(flows), alone).items():
            corrected[place] = given
        return alone, corrected

    def unseen(self, inputs: Floats) -> Ints:
        """For each row, how many of its pairs of leaves the baseline lacks."""
        return self._baseline.unseen(within_trees(inputs, self._leaves))

    @cached_property
    def _reach(self) -> Pairs:
        return Pairs(self._fitted.reach, self._model.encoder.width, self._leaves)


def site_model(store: DeviceStore, model: Model) -> SiteModel:
    basis, path = _basis(store, model), store.folder / SITE_MODEL_FILE
    with suppress(OSError, msgspec.DecodeError):
        if (kept := msgspec.msgpack.decode(path.read_bytes(), type=_Fitted)).basis == basis:
            return SiteModel(model, kept)
    fitted = _fit(store, model, basis)
    with suppress(StorageFault, OSError):  # without the file, the next command fits it again
        write_atomically(path, msgspec.msgpack.encode(fitted), mode=0o600)
        # A wipe or a new model may have come too early to delete it.
        if not (installed := store.model()) or _basis(store, installed) != basis:
            store.forget_site_model()
    return SiteModel(model, fitted)


def _basis(store: DeviceStore, model: Model) -> tuple[str, str, int]:
    return RELEASE, model.digest, store.state.revision


def _fit(store: DeviceStore, model: Model, basis: tuple[str, str, int]) -> _Fitted:
    (rows, labels, copies), leaves = _sample(store, model), _leaves_of_a_tree(model)
    correction = _correction(model, rows, labels, copies)
    reach = Pairs.reached(rows, copies, leaves, least=1)[0].bits if correction else b""
    benign = np.isin(labels, model.classes.benign)
    baseline, expected = Pairs.reached(rows[:, benign], copies[benign], leaves, _LEAST_BENIGN)
    limit = _limit(store, model, baseline, expected) if benign.any() else math.inf
    is_settled = benign.any() and expected < _MOST_NEW * baseline.per_flow
    strange = _STRANGE * baseline.per_flow if is_settled else math.inf
    return _Fitted(basis, correction, reach, baseline.bits, limit, strange)


def _sample(store: DeviceStore, model: Model) -> tuple[Leaves, Ints, Ints]:
    """Rows' leaves, classes and copies."""
    classes, counts = (
        model.classes,
        store.rows.counts(len(model.classes.names), training_only=False),
    )
    held = [label for label in classes.live if counts[label]]
    rows, labels, copies = [_leaves_of(model, [])], list[int](), list[int]()
    for label in held:
        same_side = sum((other in classes.benign) == (label in classes.benign) for other in held)
        for flows, times in store.rows.teaching(label, _MOST_ROWS // same_side):
            rows.append(_leaves_of(model, [flows]))
            labels += [label] * len(flows)
            copies += times.tolist()
    return np.hstack(rows), np.array(labels, np.int64), np.array(copies, np.int64)


def _correction(model: Model, rows: Leaves, labels: Ints, copies: Ints) -> bytes:
    """Of the classes that the site has or that the model gives its rows. Others play no part."""
    leaves, classes = _leaves_of_a_tree(model), model.classes
    table = model.weights.reshape(len(rows), leaves, -1)
    best, given = np.full(len(labels), -np.inf), np.zeros_like(labels)
    for label in classes.live:
        logits = votes(table[..., label], rows)
        best, given = np.maximum(best, logits), np.where(logits > best, label, given)
    if len(involved := np.union1d(labels, given)) < 2:
        return b""
    correction = np.zeros(table.shape, "<f4")
    for label in involved:
        errors = SHARPNESS * (labels == label) - votes(table[..., label], rows)
        correction[..., label] = ridge(rows, copies, errors, leaves, _PENALTY)
    return correction.tobytes()


def _limit(store: DeviceStore, model: Model, baseline: Pairs, expected: float) -> float:
    """A split-conformal quantile of the held-back rows, which are as new to it as any flow."""
    budget = (model.description.budget or DEFAULT_BUDGET) / 100
    samples = (store.rows.sample(i, _MOST_HELD_BACK, held_out=True) for i in model.classes.benign)
    unseen = np.sort(baseline.unseen(_leaves_of(model, itertools.chain.from_iterable(samples))))
    if (rank := math.ceil((1 - budget) * (len(unseen) + 1))) <= len(unseen):
        return float(unseen[rank - 1])
    # Too few rows for that. Markov's bound, halved as it may be where higher counts are rarer.
    return expected / (2 * budget)


def _leaves_of(model: Model, pages: Iterable[Flows]) -> Leaves:
    found = (within_trees(model.encoder.encode(each), _leaves_of_a_tree(model)) for each in pages)
    return np.hstack([np.empty((model.encoder.width, 0), np.uint8), *found])


def _leaves_of_a_tree(model: Model) -> int:
    return model.encoder.leaves // model.encoder.width
