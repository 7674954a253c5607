"""Did each update count at most once? Judged from the devices' side, and from the ledger alone."""

from collections import Counter
from collections.abc import Mapping

import numpy as np

from benchmarks.witness import Sent
from protocol.arrays import Floats

_NOISE = 1e-3


def miscounted(
    growth: Mapping[str, Floats],
    sent: list[tuple[str, Sent]],
    rows: Mapping[str, float],
    own_rows: float,
    rounds: int,
) -> int:
    """`growth` is what a run added to each device's entry.

    A device's updates are linearly independent, so least squares finds the weight that each got.
    """
    errors, weights = 0, dict[bytes, Counter[str]]()
    for name, grown in growth.items():
        updates = list({each.delta: each for device, each in sent if device == name}.values())
        basis = np.zeros((len(grown), len(updates)))
        for place, update in enumerate(updates):
            basis[:, place] = update.delta.decode(len(grown))
        found = np.linalg.lstsq(basis, grown)[0]
        errors += np.linalg.norm(basis @ found - grown) > _NOISE * np.linalg.norm(grown)
        for update, weight in zip(updates, found, strict=True):
            if abs(weight) > _NOISE:
                in_round = weights.setdefault(update.start, Counter())
                errors += name in in_round
                in_round[name] += weight
    for in_round in weights.values():
        everyone = own_rows**0.5 + sum(rows[name] ** 0.5 for name in in_round)
        # Clipping may lower a weight, but nothing may raise it.
        errors += sum(w > rows[name] ** 0.5 / everyone + _NOISE for name, w in in_round.items())
    return int(errors) + abs(len(weights) - rounds)
