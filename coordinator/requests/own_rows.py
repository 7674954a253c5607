"""Change the coordinator's own rows, after the fleet was founded."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

import msgspec
import numpy as np

from coordinator.data.dataset import MOST_ROWS
from coordinator.data.splitting import distinct
from coordinator.models import family_of
from coordinator.store.folder import Store
from coordinator.store.own_rows import ALL_PARTS, CHECKS, PARTS, OwnRows, digests, split_digests
from edge_sdk.common.readers.admission import Added, Admitted, Relabelling
from edge_sdk.common.readers.lines import OnBadRow
from edge_sdk.common.readers.sources import Source, read
from edge_sdk.common.storage.files import StrPath
from edge_sdk.common.storage.flow_origins import OriginRow
from edge_sdk.common.storage.tombstones import Tombstone, Tombstones
from protocol.arrays import Ints, Mask
from protocol.errors import InvalidInput, NotFound, WrongState
from protocol.model.encoder import Flows
from protocol.origins import NOWHERE, Calendar, Clock, Origin
from protocol.receipts.selector import Found, Selector

MOST_REMOVED = 500_000  # distinct rows, whose digests one receipt can hold


def add(
    store: Store,
    source: Source,
    label: str | None,
    alerts: Sequence[StrPath],
    on_bad_row: OnBadRow,
    again: bool,
    calendar: Calendar,
    relabel: bool = False,
    check_only: bool = False,
) -> Added:
    """A flow that teaches or judges cannot also be a check, so each stays where it came first."""
    admitted = Admitted(store.excluded_classes(), on_bad_row, calendar, Clock.here())
    parts, rows = [], 0
    for flows, labels in admitted.read(source, store.model, label, alerts):
        parts.append(replace(flows, labels=labels.astype(object)))
        _within_limit(rows := rows + len(flows))
    if not rows:
        return admitted.report(0)
    flows = Flows.concatenate(parts)
    if check_only and np.isin(flows.labels.astype(np.int64), store.model.classes.benign).any():
        raise InvalidInput("only attacks can be kept as checks; name their class")
    own, other = ((CHECKS,), PARTS) if check_only else (PARTS, (CHECKS,))
    with store.database.transaction():
        left_out, kept = {}, np.ones(len(flows), bool)
        for reason, unwanted in (
            ("forgotten", np.isin(flows.labels.astype(np.int64), store.excluded_classes())),
            ("erased", _tombstones(store).refused(flows)),
            ("withdrawn", _was_removed(store, flows, again)),
        ):
            left_out[reason], kept = int((kept & unwanted).sum()), kept & ~unwanted
        secret = store.config.secret
        taken = {digest for part in other for digest in digests(store.own_rows[part].flows, secret)}
        kept &= np.array([digest not in taken for digest in digests(flows, secret)])
        left_out["relabelled"] = _relabel(store, flows[kept], is_allowed=relabel)
        note_origins(store, flows[kept], flows.labels[kept].tolist())
        flows, copies = distinct(flows[kept])
        held = [store.own_rows[part] for part in own]
        is_first = np.ones(len(flows), bool) if check_only else _seed_part(store, flows, held)
        merged = [
            _merged(store, old, flows[side], copies[side])
            for old, side in zip(held, (is_first, ~is_first), strict=False)
        ]
        _within_limit(sum(len(part.labels) for part in merged))
        for name, part in zip(own, merged, strict=True):
            store.own_rows[name] = part
    new = sum(sum(p.copies) for p in merged) - sum(sum(p.copies) for p in held)
    return admitted.report(new, **left_out)


def note_origins(store: Store, flows: Flows, labels: list[int]) -> None:
    if flows.origins is not None:
        rows = zip(digests(flows, store.config.secret), flows.origins.tolist(), labels, strict=True)
        placed = Counter(
            OriginRow(row, at[0], at[1], at[2], label, 0) for row, at, label in rows if any(at)
        )
        store.origins.merge(each._replace(copies=n) for each, n in sorted(placed.items()))


def erase(store: Store, selector: Selector, *, whatever_is_left: bool = False) -> Found:
    clock, held = Clock.here(), sum(sum(store.own_rows[part].copies) for part in ALL_PARTS)
    if (found := store.origins.count(selector, clock, held)).flows:
        doomed = Counter[tuple[bytes, int]]()
        for placed in store.origins.matching(selector, clock):
            doomed[placed.row, placed.label] += placed.copies
            store.origins.delete(placed)
        _take(store, lambda digest, label, _: doomed[digest, label], whatever_is_left)
    return found


def digests_in(store: Store, source: Source) -> bytes:
    """Of those among the source's rows that the coordinator holds."""
    secret = store.config.secret
    held = {digest for part in ALL_PARTS for digest in digests(store.own_rows[part].flows, secret)}
    batches = read(source, store.model.encoder.schema)
    found = {
        digest for batch in batches for digest in digests(batch.flows, secret) if digest in held
    }
    if not found:
        raise NotFound(
            "the coordinator holds none of these rows; a device's go by `rescind-edge withdraw`"
        )
    if len(found) > MOST_REMOVED:
        raise InvalidInput(f"one request removes at most {MOST_REMOVED:,} rows; split the file")
    return b"".join(sorted(found))


def delete(store: Store, joined: bytes, *, whatever_is_left: bool = False) -> None:
    store.origins.delete_rows(doomed := split_digests(joined))
    _take(store, lambda digest, _, copies: copies if digest in doomed else 0, whatever_is_left)


def _take(store: Store, going: Callable[[bytes, int, int], int], whatever_is_left: bool) -> None:
    """`going` says how many copies leave, from a row's digest, label and copies."""
    family = family_of(store.network)
    for part in ALL_PARTS:
        rows = store.own_rows[part]
        gone = map(going, digests(rows.flows, store.config.secret), rows.labels, rows.copies)
        copies = np.array(rows.copies, np.int64) - np.fromiter(gone, np.int64)
        left = msgspec.structs.replace(rows, copies=copies.tolist()).only(copies > 0)
        is_needed = part in PARTS and not whatever_is_left
        if is_needed and not family.can_go_on_with(left, store.excluded_classes()):
            raise WrongState(
                f"that would leave the {part} rows with under two classes; `data add` others first"
            )
        store.own_rows[part] = left
    store.own_rows.start_generation()


def _relabel(store: Store, flows: Flows, *, is_allowed: bool) -> int:
    """As on a device: a flow is the same by its origin, or else if all of its source is held."""
    secret, held, given = store.config.secret, defaultdict(set), defaultdict(set)
    parts = {part: store.own_rows[part] for part in ALL_PARTS}
    keys = {part: digests(rows.flows, secret) for part, rows in parts.items()}
    for part, rows in parts.items():
        for digest, label in zip(keys[part], rows.labels, strict=True):
            held[digest].add(label)
    new = list(zip(digests(flows, secret), flows.labels, flows.all_origins().tolist(), strict=True))
    for digest, label, _ in new:
        given[digest].add(label)
    is_all_held = given.keys() <= held.keys()

    def is_held_as(old: int, digest: bytes, origin: Origin) -> bool:
        if origin == NOWHERE or not store.origins.copies(digest, old):
            return is_all_held
        return any(each.label == old for each in store.origins.of(digest, origin))

    changes = [
        ((digest, old), label)
        for digest, label, origin in new
        for old in held[digest] - given[digest]
        if is_held_as(old, digest, (*origin,))
    ]
    if changes and not is_allowed:
        raise Relabelling(len(changes))
    for (digest, old), label in (moved := dict(changes)).items():
        for placed in (each for each in store.origins.of(digest) if each.label == old):
            store.origins.delete(placed)
            store.origins.merge([placed._replace(label=label)])
    for part, rows in parts.items() if moved else ():
        labels = [moved.get(key, key[1]) for key in zip(keys[part], rows.labels, strict=True)]
        store.own_rows[part] = msgspec.structs.replace(rows, labels=labels)
    return len(changes)


def _tombstones(store: Store) -> Tombstones:
    orders = (store.order_of(each) for each in store.requests.values() if not each.asked.subjects)
    return Tombstones(map(Tombstone, filter(None, orders)), Clock.here())


def _was_removed(store: Store, flows: Flows, again: bool) -> Mask:
    """Not even `again` under an open request: the flow would train on, and belie the receipt."""
    requests = store.requests.unfinished() if again else store.requests.values()
    removed = split_digests(b"".join(request.asked.rows for request in requests))
    return np.array([each in removed for each in digests(flows, store.config.secret)], bool)


def _within_limit(rows: int) -> None:
    if rows > MOST_ROWS:
        raise InvalidInput(f"the coordinator holds at most {MOST_ROWS:,} rows; nothing was added")


def _seed_part(store: Store, flows: Flows, held: list[OwnRows]) -> Mask:
    """A flow that is held already stays on its side."""
    seed, validation = (set(digests(part.flows, store.config.secret)) for part in held)
    dealt = family_of(store.network).seed_part(flows, np.random.default_rng(len(seed)))
    pairs = zip(digests(flows, store.config.secret), dealt, strict=True)
    return np.array([each in seed or (new and each not in validation) for each, new in pairs], bool)


def _merged(store: Store, old: OwnRows, flows: Flows, copies: Ints) -> OwnRows:
    """A second reading adds no copies. Only their origins tell two sources' equal flows apart."""
    both = Flows.concatenate([old.flows, flows])
    labels = np.array([*old.labels, *flows.labels], np.int64)
    first: dict[tuple[bytes, int], int] = {}
    keys = zip(digests(both, store.config.secret), labels.tolist(), strict=True)
    places = [first.setdefault(key, place) for place, key in enumerate(keys)]
    most = np.zeros(len(both), np.int64)
    np.maximum.at(most, places, [*old.copies, *copies])
    if flows.origins is not None:  # of rows that were held already
        known = [place for place in places[len(old.labels) :] if place < len(old.labels)]
        placed = map(
            store.origins.copies,
            digests(both[np.array(known, np.int64)], store.config.secret),
            labels[known].tolist(),
        )
        most[known] = np.maximum(most[known], np.fromiter(placed, np.int64))
    return OwnRows.counted(both[most > 0], labels[most > 0], most[most > 0])
