"""Flows unlike any site's benign traffic: they reach many pairs of leaves that it does not."""

import logging
import math

import numpy as np
from msgspec.structs import replace

from edge_sdk.detection.answers import Detection
from edge_sdk.store.folder import DeviceStore
from protocol.arrays import Floats, Ints
from protocol.errors import WrongState
from protocol.model.familiar import KnownPairs
from protocol.model.manifest import Model

NAME = "unfamiliar"  # in place of a class
_MOST_ROWS = 10_000  # of a class, that set the limit

log = logging.getLogger("rescind.device")


def require(model: Model) -> None:
    if not model.familiar:
        raise WrongState(
            f"model {model.version} cannot tell unfamiliar flows; that takes the model `forest`, "
            "trained on benign rows by a coordinator of this release"
        )


class Fence:
    """Around what one model finds familiar, as wide as the false-alarm budget needs it."""

    def __init__(self, model: Model, store: DeviceStore | None) -> None:
        self._pairs, self.limit = None, math.inf
        if familiar := model.familiar:
            self._pairs = KnownPairs(familiar, model.encoder.width, model.encoder.leaves)
            own = self._held_back(model, store) if store else []
            # A split-conformal quantile, if the device has the rows for one.
            rank = math.ceil((100 - familiar.budget) * (len(own) + 1) / 100)
            self.limit = own[rank - 1] if rank <= len(own) else familiar.limit
        if not self._pairs or self.limit >= self._pairs.per_flow:
            log.warning(
                "model %s calls no flow unfamiliar: it knows too few benign rows for its budget "
                "of false alarms; add some and train",
                model.version,
            )

    def flag(self, found: list[Detection], inputs: Floats) -> None:
        """An alert of a class stays one of that class."""
        unseen = self.unseen(inputs)
        for place in np.flatnonzero(unseen > self.limit).tolist():
            if not found[place].alert:
                pairs = int(unseen[place])
                found[place] = replace(found[place], label=NAME, alert=True, unseen_pairs=pairs)

    def unseen(self, inputs: Floats) -> Ints:
        leaves = inputs.astype(np.int64)
        return self._pairs.unseen(leaves) if self._pairs else np.zeros(len(leaves), np.int64)

    def _held_back(self, model: Model, store: DeviceStore) -> list[int]:
        """These rows have neither grown a tree nor been counted, just as a new flow has not."""
        return sorted(
            unseen
            for label in model.classes.benign
            for flows in store.rows.sample(label, _MOST_ROWS, held_out=True)
            for unseen in self.unseen(model.encoder.encode(flows)).tolist()
        )
