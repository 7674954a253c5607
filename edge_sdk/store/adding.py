"""Put labelled flows into a device's store."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager

from edge_sdk.common.readers.admission import Added, Admitted
from edge_sdk.common.readers.labels import class_index
from edge_sdk.common.readers.lines import OnBadRow
from edge_sdk.common.readers.sources import Source
from edge_sdk.common.storage.files import StrPath
from edge_sdk.store.folder import DeviceStore
from edge_sdk.store.journal import Journal
from protocol.errors import InvalidInput, WrongState
from protocol.model.manifest import Model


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
        raise InvalidInput("give a list of the ids that `detect` printed")
    with _growing(store), closing((journal := Journal(store.folder)).database):
        classes = in_service().classes
        if (index := class_index(classes, label)) in classes.masked:
            raise WrongState(f"the class {label} was forgotten; nothing was labelled")
        flows = journal.recall(ids)
        if withdrawn := sum(map(_barred(store, again), store.rows.digests(flows))):
            raise WrongState(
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
            raise WrongState("this device has left its fleet; join again with a new ticket")
        held, most = store.rows.distinct(), store.limits.rows
        yield
        if (merged := store.rows.distinct()) > max(held, most):
            raise InvalidInput(
                f"this device may store {most:,} distinct rows, and would hold {merged:,}; "
                "nothing was added, so add fewer or see `rescind-edge limits`"
            )
