"""Long lists, a page at a time."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar
from urllib.parse import urlencode

T = TypeVar("T")

PAGE_SIZE = 20


@dataclass(frozen=True)
class Pager(Generic[T]):
    items: Sequence[T]
    skipped: int
    total: int
    earlier: str  # the query that leads there, if there is such a page
    later: str

    @classmethod
    def fetching(
        cls,
        fetch: Callable[[int, int], Sequence[T]],
        total: int,
        query: Mapping[str, str],
        name: str = "page",
        size: int = PAGE_SIZE,
    ) -> "Pager[T]":
        """`fetch` takes how many to skip, and how many to give. Past the end is the last page."""
        asked, last = query.get(name, "")[:9], max(1, math.ceil(total / size))
        page = min(max(int(asked) if asked.isdecimal() else 1, 1), last)
        earlier, later = (
            f"?{urlencode({**query, name: other})}" * (1 <= other <= last)
            for other in (page - 1, page + 1)
        )
        skipped = (page - 1) * size
        return cls(fetch(skipped, size), skipped, total, earlier, later)

    @classmethod
    def of(
        cls, items: Sequence[T], query: Mapping[str, str], name: str = "page", size: int = PAGE_SIZE
    ) -> "Pager[T]":
        return cls.fetching(lambda at, count: items[at : at + count], len(items), query, name, size)
