"""Put labelled flows into a device's store."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager

import numpy as np
from msgspec import Struct

from edge_sdk.files import StrPath
from edge_sdk.journal import Journal
from edge_sdk.readers.labels import class_index
from edge_sdk.readers.lines import BadRow, OnBadRow
from edge_sdk.readers.sources import Source, read_classified
from edge_sdk.store import DeviceStore
from protocol.arrays import Ints
from protocol.encoder import Flows
from protocol.errors import RescindError
from protocol.model import Model


class Added(Struct, frozen=True):
    rows: int  # newly stored
    known: int  # held already
    forgotten: int  # left out, because their class was forgotten
    skipped: int = 0  # bad rows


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
            raise RescindError("no row could be read, so nothing was added")

    def report(self, new: int) -> Added:
        return Added(new, self._good - new, self._forgotten, self._skipped)

    def _skip(self, problem: BadRow) -> None:
        self._on_bad_row(problem)
        self._skipped += 1


def add(
    store: DeviceStore,
    in_service: Callable[[], Model],
    source: Source,
    label: str | None,
    alerts: Sequence[StrPath],
    on_bad_row: OnBadRow,
) -> Added:
    model = in_service()
    admitted = Admitted(model.classes.masked, on_bad_row)
    with store.rows.staged(admitted.read(source, model, label, alerts)) as staged, _growing(store):
        new = store.rows.merge(staged)
        store.rows.keep_classes(in_service().classes.live)  # one may have been forgotten since
    return admitted.report(new)


def correct(store: DeviceStore, model: Model, ids: Sequence[str], label: str) -> int:
    if isinstance(ids, str) or not ids:
        raise RescindError("give a list of the ids that `detect` printed")
    if (index := class_index(model.classes, label)) in model.classes.masked:
        raise RescindError(f"the class {label} was forgotten; nothing was labelled")
    journal = Journal(store.folder)
    with closing(journal.database):
        flows = journal.recall(ids)
    with _growing(store):
        store.rows.correct(flows, index)
    return len(flows)


@contextmanager
def _growing(store: DeviceStore) -> Iterator[None]:
    """A transaction that is undone if the device would hold more than it may."""
    with store.change() as state:
        if state.removed or any(
            pending.withdrawal.scope == "device" for pending in store.withdrawals.values()
        ):
            raise RescindError("this device has left its fleet; join again with a new ticket")
        held, most = store.rows.distinct(), store.limits.rows
        yield
        if (merged := store.rows.distinct()) > max(held, most):
            raise RescindError(
                f"this device may store {most:,} distinct rows, and would hold {merged:,}; "
                "nothing was added, so add fewer or see `rescind-edge limits`"
            )
