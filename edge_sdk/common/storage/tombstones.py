"""Keep flows that were erased from being stored again."""

from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from protocol.arrays import Mask
from protocol.model.encoder import Flows
from protocol.origins import EARLIEST, NEVER, Clock, microseconds
from protocol.receipts.selector import AddressIndex, Selector


class Tombstone(NamedTuple):
    selector: Selector
    latest: int = 0  # the time of the last flow that it deleted, since clocks differ

    def span(self, clock: Clock) -> tuple[int, int]:
        """Unless it keeps an address out, it ends when it was asked."""
        selector, latest = self.selector, self.latest if clock.believes(self.latest) else 0
        asked = max(selector.cutoff, latest + 1)
        end = microseconds(selector.until) if selector.until else NEVER
        start = microseconds(selector.since) if selector.since else -NEVER
        return start, end if selector.keep_out else min(end, asked)


class Tombstones:
    def __init__(self, tombstones: Iterable[Tombstone], clock: Clock) -> None:
        self._tombstones, self._horizon = list(tombstones), clock.horizon
        self._spans = [tombstone.span(clock) for tombstone in self._tombstones]
        self._end = max((end for _, end in self._spans), default=0)
        spans = zip(self._tombstones, self._spans, strict=True)
        self._periods = _merged(
            span for tombstone, span in spans if not tombstone.selector.networks
        )
        self._naming = lru_cache(2**14)(
            AddressIndex(tombstone.selector for tombstone in self._tombstones).naming
        )

    def __bool__(self) -> bool:
        return bool(self._tombstones)

    def refuse(self, time: int, source: bytes, destination: bytes) -> bool:
        """Without a valid time, a flow of an erased address cannot show that it came later."""
        if self._end <= time <= self._horizon:
            return False
        named = self._naming(source) + self._naming(destination)
        if not (named or self._periods):
            return False
        if not EARLIEST <= time <= self._horizon:
            selectors = (self._tombstones[number].selector for number in named)
            return any(not (each.since or each.until) for each in selectors)
        spans = [*(self._spans[number] for number in named), *self._periods]
        return any(start <= time < end for start, end in spans)

    def refused(self, flows: Flows) -> Mask:
        if flows.origins is None or not self:
            return np.zeros(len(flows), bool)
        return np.fromiter(map(self.refuse, *flows.origins.T.tolist()), bool, len(flows))


def _merged(spans: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    """A limit on age adds one span a day, each of which holds the last."""
    merged: list[tuple[int, int]] = []
    for start, end in sorted(spans):
        if merged and start <= merged[-1][1]:
            start, end = merged[-1][0], max(end, merged.pop()[1])
        merged.append((start, end))
    return merged
