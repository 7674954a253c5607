"""Put labelled flows into a device's store, and look up what a person has said of a flow."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager

import numpy as np
from msgspec.structs import replace

from edge_sdk.common.learning.inference import verdicts
from edge_sdk.common.readers.admission import Added, Admitted
from edge_sdk.common.readers.labels import class_index
from edge_sdk.common.readers.lines import OnBadRow
from edge_sdk.common.readers.sources import Source
from edge_sdk.common.storage.files import StrPath
from edge_sdk.store import relabelling, sample
from edge_sdk.store.folder import DeviceStore
from edge_sdk.store.journal import Journal, as_flows
from edge_sdk.store.rows import BY_LABEL, origins_of
from protocol.arrays import Ints
from protocol.errors import InvalidInput, WrongState
from protocol.model.encoder import Flows
from protocol.model.manifest import Classes, Model
from protocol.origins import LOCAL, Calendar, Origin

_NEARLY_FULL = 0.9


def add(
    store: DeviceStore,
    in_service: Callable[[], Model],
    source: Source,
    label: str | None,
    alerts: Sequence[StrPath],
    on_bad_row: OnBadRow,
    again: bool = False,
    calendar: Calendar = LOCAL,
    relabel: bool = False,
) -> Added:
    model = in_service()
    admitted = Admitted(model.classes.masked, on_bad_row, calendar, store.clock())
    batches = admitted.read(source, model, label, alerts)
    benign, called_attacks = model.classes.benign, 0

    def checked(batch: tuple[Flows, Ints]) -> tuple[Flows, Ints]:
        """The site's correction will silence such flows, though they may be an infection."""
        nonlocal called_attacks
        flows, labels = batch
        if label and not alerts and len(flows) and labels[0] in benign:
            given = verdicts(model, flows, store.limits.threads)
            called_attacks += int(np.isin(given, benign, invert=True).sum())
        return batch

    names = model.classes.names
    new, others = admit(store, in_service, names, map(checked, batches), again, relabel)
    report = admitted.report(new, **others)
    return replace(report, called_attacks=called_attacks, warning=fullness(store))


def admit(
    store: DeviceStore,
    in_service: Callable[[], Model],
    names: list[str],
    batches: Iterable[tuple[Flows, Ints]],
    again: bool,
    relabel: bool,
) -> tuple[int, dict[str, int]]:
    """How many flows were new, how many were relabelled, and how many left out for each reason."""
    with store.rows.staged(batches, names) as staged, _growing(store):
        left_out = {"forgotten": staged.drop_forgotten(in_service().classes)}  # while it was read
        if tombstones := store.tombstones(again=again):
            left_out["erased"] = staged.drop(lambda _, *origin: tombstones.refuse(*origin))
        if store.rows.any_withdrawn():
            is_withdrawn = _withdrawn(store, again)
            left_out["withdrawn"] = staged.drop(lambda digest, *at: is_withdrawn(digest, at))
        changed = {"relabelled": relabelling.relabel(store.rows, staged, is_allowed=relabel)}
        return store.rows.merge(staged, with_origins=store.limits.origins), left_out | changed


def correct(
    store: DeviceStore,
    in_service: Callable[[], Model],
    ids: Sequence[str],
    label: str,
    again: bool = False,
    share: bool = False,
) -> int:
    """What is harmless at one site may be an attack at another, so that stays unless shared."""
    if isinstance(ids, str) or not ids:
        raise InvalidInput("give a list of the ids that `detect` printed")
    with _growing(store), closing((journal := Journal(store.folder)).database):
        classes = (model := in_service()).classes
        if (index := class_index(classes, label)) in classes.masked:
            raise WrongState(f"the class {label} was forgotten; nothing was labelled")
        groups = list(map(as_flows, journal.recall(ids)))
        flows = Flows.concatenate(groups)
        digests = store.rows.digests(flows)
        is_withdrawn = list(map(_withdrawn(store, again), digests, origins_of(flows)))
        if withdrawn := int((store.tombstones(again=again).refused(flows) | is_withdrawn).sum()):
            raise WrongState(
                f"{withdrawn:,} of these flows {'was' if withdrawn == 1 else 'were'} withdrawn, so "
                "nothing was labelled; once the receipt is in, --again stores such flows"
            )
        stored_as = store.rows.names.register(classes.names)[index]
        for group in groups:
            is_attack = not np.isin(verdicts(model, group), classes.benign).all()
            local = is_attack and index in classes.benign and not share
            store.rows.correct(group, stored_as, by=BY_LABEL, local=local)
    return len(flows)


def _withdrawn(store: DeviceStore, again: bool) -> Callable[[bytes, Origin], bool]:
    """Not even `again` under an open request: the flow would train on, and belie the receipt."""
    withdrawals = store.open_withdrawals() if again else store.all_withdrawals()
    rows, barring = store.rows, {pending.withdrawal.id for pending in withdrawals}
    return lambda digest, origin: bool(
        rows.holder(digest) or rows.withdrawal_of(digest, origin) in barring
    )


@contextmanager
def _growing(store: DeviceStore) -> Iterator[None]:
    """A transaction that is undone if the device would hold more than it may."""
    with store.change() as state:
        state.renew_mark()
        if store.has_left:
            raise WrongState("this device has left its fleet; join again with a new ticket")
        held, most = store.rows.distinct(), store.limits.rows
        yield
        sample.make_room(store)
        if (merged := store.rows.distinct()) > max(held, most):
            raise InvalidInput(
                f"this device may store {most:,} distinct rows, and would hold {merged:,}; "
                "nothing was added, so add fewer or see `rescind-edge limits`"
            )


def fullness(store: DeviceStore) -> str:
    """A warning, if labelled rows come near to the limit. The sample would make room for them."""
    held, most = store.rows.distinct() - sample.size(store), store.limits.rows
    if held < _NEARLY_FULL * most:
        return ""
    return (
        f"this device holds {held:,} of the {most:,} labelled rows that it may, and then refuses "
        "more; raise that with `rescind-edge limits --rows`"
    )


def labelled_benign(store: DeviceStore, flows: Flows, classes: Classes) -> list[str | None]:
    """For each flow, the benign class that it was given."""
    if not store.database.execute("SELECT 1 FROM rows WHERE corrected LIMIT 1"):
        return [None] * len(flows)
    digests = store.rows.digests(flows)
    query = (
        f"SELECT digest, label FROM rows WHERE corrected AND corrected = {BY_LABEL} "
        "AND withdrawal = '' "
        f"AND digest IN ({', '.join('?' * len(digests))})"
    )
    if not (given := dict(store.database.execute(query, *digests))):
        return [None] * len(digests)
    labels = store.rows.names.labels(classes.names)
    benign = {labels[index]: classes.names[index] for index in classes.benign}
    return [benign.get(given[digest]) if digest in given else None for digest in digests]
