"""Count the flows of a source as they are admitted to a store, or left out."""

from collections.abc import Iterator, Sequence

import numpy as np
from msgspec import Struct

from edge_sdk.common.readers.lines import BadRow, OnBadRow
from edge_sdk.common.readers.sources import Source, read_classified
from edge_sdk.common.storage.files import StrPath
from protocol.arrays import Ints
from protocol.errors import InvalidInput
from protocol.model.encoder import Flows
from protocol.model.manifest import Model


class Added(Struct, frozen=True):
    rows: int  # newly stored
    known: int  # held already
    forgotten: int  # left out, because their class was forgotten
    skipped: int = 0  # bad rows
    withdrawn: int = 0  # left out, because they were withdrawn
    erased: int = 0  # left out, because their address or period was erased, or they are too old
    called_attacks: int = 0  # by the fleet's model, of flows that were all given a benign class


class Admitted:
    """The flows of a source, less those of `unwanted` classes, counted as they pass."""

    def __init__(self, unwanted: list[int], on_bad_row: OnBadRow) -> None:
        self._unwanted, self._on_bad_row = unwanted, on_bad_row
        self._good = self._forgotten = self._skipped = 0

    def read(
        self, source: Source, model: Model, label: str | None, alerts: Sequence[StrPath]
    ) -> Iterator[tuple[Flows, Ints]]:
        for flows, labels in read_classified(source, model, label, alerts, self._skip):
            live = ~np.isin(labels, self._unwanted)
            self._good += int(live.sum())
            self._forgotten += int((~live).sum())
            yield flows[live], labels[live]
        if self._skipped and not self._good + self._forgotten:
            raise InvalidInput("no row could be read, so nothing was added")

    def report(self, new: int, *, forgotten: int = 0, withdrawn: int = 0, erased: int = 0) -> Added:
        """The others were left out after they had passed."""
        known = self._good - new - forgotten - withdrawn - erased
        return Added(new, known, self._forgotten + forgotten, self._skipped, withdrawn, erased)

    def _skip(self, problem: BadRow) -> None:
        self._on_bad_row(problem)
        self._skipped += 1
