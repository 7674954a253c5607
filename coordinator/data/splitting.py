"""Stratified splits that keep identical flows together, so no row survives on another side."""

from collections.abc import Callable, Sequence

import numpy as np

from protocol.arrays import Ints
from protocol.crypto.keys import framed, sha256
from protocol.model.encoder import Flows


def plain_digests(flows: Flows) -> list[bytes]:
    rows = zip(flows.numbers.astype("<f4"), flows.words, strict=True)
    return [sha256(framed(numbers.tobytes(), *words)) for numbers, words in rows]


def feature_groups(flows: Flows) -> Ints:
    """One number for each distinct feature vector, in order of first appearance."""
    seen: dict[tuple[bytes, tuple[str, ...]], int] = {}
    keys = zip(map(np.ndarray.tobytes, flows.numbers), map(tuple, flows.words), strict=True)
    return np.array([seen.setdefault(key, len(seen)) for key in keys], np.int64)


def distinct(flows: Flows) -> tuple[Flows, Ints]:
    """Each combination of features and label once, and how often it occurs."""
    labels = np.unique(flows.labels, return_inverse=True)[1]
    pairs = np.stack([feature_groups(flows), labels], axis=1)
    _, first, copies = np.unique(pairs, axis=0, return_index=True, return_counts=True)
    return flows[first], copies


def deal(
    flows: Flows, shares: Callable[[], Sequence[float] | np.ndarray], random: np.random.Generator
) -> Ints:
    """The part that each row goes to. `shares` is asked once for each class."""
    groups = feature_groups(flows)
    group_labels = flows.labels[np.unique(groups, return_index=True)[1]]
    parts = np.zeros(len(group_labels), np.int64)
    for label in np.unique(group_labels):
        members = random.permutation(np.flatnonzero(group_labels == label))
        # A class's first group lands in the first part, so that a tiny class is still learned.
        places = (np.arange(len(members)) + 0.499) / len(members)
        parts[members] = np.searchsorted(np.cumsum(shares())[:-1], places)
    return parts[groups]
