"""Keep flows that were erased from being stored again."""

from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from protocol.arrays import Mask
from protocol.model.encoder import Flows
from protocol.origins import microseconds
from protocol.receipts.selector import Selector

_NEVER = 2**63


class Bar(NamedTuple):
    selector: Selector
    latest: int = 0  # the time of the last flow that it deleted, since clocks differ

    @property
    def span(self) -> tuple[int, int]:
        """Unless it keeps an address out, it ends when it was asked."""
        selector = self.selector
        asked = max(microseconds(selector.asked) + 10**6, self.latest + 1)
        end = microseconds(selector.until) if selector.until else _NEVER
        start = microseconds(selector.since) if selector.since else -_NEVER
        return start, end if selector.keep_out else min(end, asked)


class Bars:
    def __init__(self, bars: Iterable[Bar]) -> None:
        self._bars = list(bars)
        self._periods = _merged(bar.span for bar in self._bars if not bar.selector.networks)
        self._naming = lru_cache(2**14)(self._spans_of)

    def __bool__(self) -> bool:
        return bool(self._bars)

    def refuse(self, time: int, source: bytes, destination: bytes) -> bool:
        """Without a time, a flow of an erased address cannot show that it came later."""
        named = self._naming(source) + self._naming(destination)
        if not time:
            return any(start == -_NEVER and not has_end for start, _, has_end in named)
        return any(start <= time < end for start, end, *_ in (*named, *self._periods))

    def refused(self, flows: Flows) -> Mask:
        if flows.places is None or not self:
            return np.zeros(len(flows), bool)
        return np.array([self.refuse(*place) for place in flows.places.tolist()], bool)

    def _spans_of(self, address: bytes) -> list[tuple[int, int, bool]]:
        naming = (bar for bar in self._bars if bar.selector.names(address))
        return [(*bar.span, bar.selector.until is not None) for bar in naming]


def _merged(spans: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    """A limit on age adds one span a day, each of which holds the last."""
    merged: list[tuple[int, int]] = []
    for start, end in sorted(spans):
        if merged and start <= merged[-1][1]:
            start, end = merged[-1][0], max(end, merged.pop()[1])
        merged.append((start, end))
    return merged
