"""Check, weight and book the updates of a round."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import msgspec
import numpy as np

from coordinator.state.records import Member, class_source
from edge_sdk.rows import MOST_IN_MEMORY
from protocol.arrays import Floats, Ints
from protocol.keys import framed, sha256
from protocol.parsing import unpack
from protocol.steps import Update
from protocol.tensors import Tensor

_UPDATE = msgspec.msgpack.Decoder(Update)


@dataclass(frozen=True)
class Contribution:
    delta: Tensor  # kept as it came, which takes a quarter of the memory
    digest: bytes

    @classmethod
    def checked(cls, delta: Tensor, size: int, reply: bytes) -> "Contribution":
        """Rejects a bad update as it arrives, before it counts towards the quorum."""
        delta.decode(size)
        return cls(delta, sha256(reply))


def update_parser(size: int) -> Callable[[bytes], Contribution]:
    return lambda reply: Contribution.checked(unpack(reply, _UPDATE).delta, size, reply)


def counts_of(member: Member, classes: int, excluded: list[int]) -> Ints:
    """Its class counts, scaled down to the most rows that a device can train on."""
    counts = np.zeros(classes)
    counts[: len(member.counts)] = member.counts
    counts[excluded] = 0
    return np.ceil(counts * min(1, MOST_IN_MEMORY / max(counts.sum(), 1))).astype(np.int64)


def shares(rows: Iterable[float]) -> list[float]:
    """By the square root of the rows: no large device dominates, and small ones leave a trace."""
    roots = np.sqrt(np.array(list(rows), float))
    return [float(share) for share in roots / roots.sum()]


def clipped(delta: Floats, bound: float) -> Floats:
    norm = float(np.linalg.norm(delta.astype(np.float64)))
    return delta if norm <= bound else (delta * np.float64(bound / norm)).astype(np.float32)


def class_sources(counts: Ints) -> list[str]:
    return [class_source(int(index)) for index in np.flatnonzero(counts)]


def round_commitment(previous: list[str], digests: Mapping[str, bytes]) -> str:
    """Chains every accepted reply of a job, by pseudonym."""
    fields = (field for pair in sorted(digests.items()) for field in pair)
    return sha256(framed("rescind/round", *previous[-1:], *fields)).hex()
