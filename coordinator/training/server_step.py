"""The coordinator's step in a gradient round: Adam, in a form that the ledger can book.

All gradients of a round are scaled alike, so each sender's part of the step is known. Momentum
would spread that part over later rounds. It is booked at once instead, and devices get weights
that lag behind, which comes to the same.
"""

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from coordinator.store.ledger import Draft, Moments
from protocol.arrays import Floats

_MOMENTUM, _DECAY = 0.5, 0.9
_FLOOR = 0.2  # of the typical gradient. Without it, parts that cancel would grow without bound


def weights_to_send(draft: Draft) -> Floats:
    return draft.weights + draft.moments.lag if draft.moments else draft.weights


def scaled(draft: Draft, parts: Callable[[], Iterable[Floats]], rate: float) -> Iterator[Floats]:
    """What each part of the fleet's gradient adds to the weights. They are not all held at once."""
    nothing = np.zeros(len(draft.total), np.float32)
    total, earlier = sum(parts(), nothing), draft.moments or Moments(0, nothing, nothing)
    rounds, square = earlier.rounds + 1, _DECAY * earlier.square + (1 - _DECAY) * total**2
    spread = np.sqrt(square / (1 - _DECAY**rounds))
    scale = rate / (spread + _FLOOR * np.sqrt(np.mean(spread**2)) + 1e-8)
    draft.moments = Moments(rounds, square, _MOMENTUM * (earlier.lag - total * scale))
    return (part * scale for part in parts())
