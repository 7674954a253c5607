"""The conflict graph: which withdrawals may run together, and which goes first."""

from collections.abc import Sequence

import numpy as np

from protocol.arrays import Mask


def jaccard(first: Mask, second: Mask) -> float:
    return float((first & second).sum() / max((first | second).sum(), 1))


def next_wave(heads: Sequence[Mask], thin: Sequence[set[int]], threshold: float) -> list[int]:
    """The unconnected requests, and of each connected group the one with most conflict mass.

    `thin` holds the poorly validated rare classes that each touches; sharing one connects too.
    """
    overlap = np.array([[jaccard(first, second) for second in heads] for first in heads])
    linked = (overlap > threshold) | np.array([[bool(a & b) for b in thin] for a in thin])
    reach = linked | np.eye(len(heads), dtype=bool)
    for middle in range(len(heads)):
        reach |= np.outer(reach[:, middle], reach[middle])
    mass = overlap.sum(axis=1) - overlap.diagonal()
    return sorted({int(np.flatnonzero(group)[mass[group].argmax()]) for group in reach})
