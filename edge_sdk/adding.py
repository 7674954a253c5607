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
    withdrawn: int = 0  # left out, because they were withdrawn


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

    def report(self, new: int, *, forgotten: int = 0, withdrawn: int = 0) -> Added:
        """`forgotten` and `withdrawn` rows were left out after they had passed."""
        known = self._good - new - forgotten - withdrawn
        return Added(new, known, self._forgotten + forgotten, self._skipped, withdrawn)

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
    again: bool = False,
) -> Added:
    model = in_service()
    admitted = Admitted(model.classes.masked, on_bad_row)
    batches = admitted.read(source, model, label, alerts)
    with store.rows.staged(batches, model.classes.names) as staged, _growing(store):
        forgotten = staged.drop_forgotten(in_service().classes)  # since the reading began
        withdrawn = staged.drop(_barred(store, again)) if store.rows.any_withdrawn() else 0
        new = store.rows.merge(staged)
    return admitted.report(new, forgotten=forgotten, withdrawn=withdrawn)


def correct(
    store: DeviceStore,
    in_service: Callable[[], Model],
    ids: Sequence[str],
    label: str,
    again: bool = False,
) -> int:
    if isinstance(ids, str) or not ids:
        raise RescindError("give a list of the ids that `detect` printed")
    with _growing(store), closing((journal := Journal(store.folder)).database):
        classes = in_service().classes
        if (index := class_index(classes, label)) in classes.masked:
            raise RescindError(f"the class {label} was forgotten; nothing was labelled")
        flows = journal.recall(ids)
        if withdrawn := sum(map(_barred(store, again), store.rows.digests(flows))):
            raise RescindError(
                f"{withdrawn:,} of these flows {'was' if withdrawn == 1 else 'were'} withdrawn, so "
                "nothing was labelled; once the receipt is in, --again stores such flows"
            )
        store.rows.correct(flows, index, classes.names)
    return len(flows)


def _barred(store: DeviceStore, again: bool) -> Callable[[bytes], bool]:
    """Not even `again` under an open request: the flow would train on, and belie the receipt."""
    withdrawals = store.open_withdrawals() if again else store.all_withdrawals()
    barring = {pending.withdrawal.id for pending in withdrawals}
    return lambda digest: store.rows.withdrawal_of(digest) in barring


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
