"""Merge the updates of a round, in a way that the ledger can book to each sender."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import msgspec
import numpy as np

from coordinator.store.records import class_source
from protocol.arrays import Floats, Ints
from protocol.crypto.keys import framed, sha256
from protocol.model.tensors import Tensor
from protocol.parsing import unpack
from protocol.wire.steps import Update

# The longest update. No one device moves the median far, and none has a say in the house's own.
_OVER_MEDIAN, _OVER_HOUSE = 1.5, 3.0
_GRADIENT_OVER_MEDIAN = 3.0
_UPDATE = msgspec.msgpack.Decoder(Update)


@dataclass(frozen=True)
class Contribution:
    sent: Tensor  # kept as it came, which takes a quarter of the memory
    size: int
    digest: bytes
    length: float

    @classmethod
    def checked(cls, delta: Tensor, size: int, reply: bytes) -> "Contribution":
        """Rejects a bad update as it arrives, before it counts towards the quorum."""
        return cls(delta, size, sha256(reply), _length(delta.decode(size)))

    @property
    def delta(self) -> Floats:
        return self.sent.decode(self.size)


# From the house's update, the devices' updates, and the share of each with the house's first,
# to what each of them adds, in the order of the shares.
Aggregate = Callable[[Floats, Sequence[Contribution], Sequence[float]], Iterator[Floats]]


def clipped_mean(
    own: Floats, updates: Sequence[Contribution], shares: Sequence[float]
) -> Iterator[Floats]:
    bound = min(_OVER_HOUSE * _length(own), _OVER_MEDIAN * _median_length(own, updates))
    return weighted_within(bound, own, updates, shares)


def clipped_gradients(
    own: Floats, updates: Sequence[Contribution], shares: Sequence[float]
) -> Iterator[Floats]:
    """Looser, since a site that the model serves badly rightly has the longest."""
    return weighted_within(
        _GRADIENT_OVER_MEDIAN * _median_length(own, updates), own, updates, shares
    )


def weighted_within(
    bound: float, own: Floats, updates: Sequence[Contribution], shares: Sequence[float]
) -> Iterator[Floats]:
    yield shares[0] * own
    for update, share in zip(updates, shares[1:], strict=True):
        yield update.delta * np.float32(share * min(1.0, bound / (update.length or 1)))


def update_parser(size: int) -> Callable[[bytes], Contribution]:
    return lambda reply: Contribution.checked(unpack(reply, _UPDATE).delta, size, reply)


def shares(rows: Iterable[float]) -> list[float]:
    """By the square root of the rows: no large device dominates, and small ones leave a trace."""
    roots = np.sqrt(np.array(list(rows), float))
    return [float(share) for share in roots / roots.sum()]


def gradient_shares(counts: Sequence[Ints], tilt: float) -> list[float]:
    """By the chance that a batch of all rows in one place would draw a row of each party."""
    chances = np.array(counts) @ np.maximum(np.sum(counts, axis=0), 1.0) ** -tilt
    return [float(share) for share in chances / chances.sum()]


def clipped(delta: Floats, bound: float) -> Floats:
    norm = _length(delta)
    return delta if norm <= bound else (delta * np.float64(bound / norm)).astype(np.float32)


def class_sources(counts: Ints) -> list[str]:
    return [class_source(int(index)) for index in np.flatnonzero(counts)]


def round_commitment(previous: list[str], digests: Mapping[str, bytes]) -> str:
    """Chains every accepted reply of a job, by pseudonym."""
    fields = (field for pair in sorted(digests.items()) for field in pair)
    return sha256(framed("rescind/round", *previous[-1:], *fields)).hex()


def _median_length(own: Floats, updates: Sequence[Contribution]) -> float:
    return float(np.median([_length(own), *(update.length for update in updates)]))


def _length(delta: Floats) -> float:
    return float(np.linalg.norm(delta.astype(np.float64)))
