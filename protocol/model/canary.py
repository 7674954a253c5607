"""Canaries: secret random rows whose labels only a model that trained on them can know."""

import hashlib
from collections.abc import Sequence
from typing import Annotated

import numpy as np
from msgspec import Meta, Struct

from protocol.arrays import Floats, Ints
from protocol.crypto.keys import Bytes32, framed, sha256

ROWS = 32
TRACE = 4.0  # the least z that shows a model to have learned a canary
_LOWEST, _HIGHEST = -4.0, 3.0


class Canary(Struct, frozen=True):
    seed: Bytes32
    version: Annotated[int, Meta(ge=0)]
    classes: Annotated[int, Meta(ge=2)]

    def commitment(self) -> str:
        return sha256(framed("rescind/canary", self.seed, f"{self.version} {self.classes}")).hex()

    def rows(self, width: int) -> tuple[Floats, Ints]:
        stream = hashlib.shake_256(framed("rescind/canary-rows", self.seed))
        words = np.frombuffer(stream.digest(4 * ROWS * (1 + width)), ">u4").astype(np.int64)
        inputs = words[ROWS:].reshape(ROWS, width) / 2**31 - 1
        return inputs.astype(np.float32), words[:ROWS] % self.classes

    def z(self, logits: Floats, live: Sequence[int]) -> float:
        """How far `logits` for `rows` favour the secret labels: N(0, 1) if they were never seen."""
        labels = self.rows(0)[1]
        live = [index for index in live if index < self.classes]
        kept = np.isin(labels, live)
        if not kept.any():
            return 0.0
        # Centring cancels the softmax's normaliser, so logits serve as log-probabilities.
        scores = logits[kept].astype(np.float64)
        lead = scores[np.arange(len(scores)), labels[kept]] - scores[:, live].mean(axis=1)
        spread = np.sqrt(scores[:, live].var(axis=1).sum())
        return float(lead.sum() / spread) if spread > 0 else 0.0


def bounds(before: float, tests: int) -> tuple[float, float]:
    """The range of z that counts as forgotten, widened so that `tests` err as rarely as one."""
    from statistics import NormalDist  # it brings `decimal` along, which an agent never needs

    normal = NormalDist()
    lowest = normal.inv_cdf(normal.cdf(_LOWEST) / tests)
    highest = -normal.inv_cdf(normal.cdf(-_HIGHEST) / tests)
    return lowest, min(highest, before / 2) if before >= TRACE else highest
