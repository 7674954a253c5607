"""Change the coordinator's own rows, after the fleet was founded."""

from collections.abc import Sequence

import numpy as np

from coordinator.data.dataset import MOST_ROWS
from coordinator.data.splitting import distinct
from coordinator.models import family_of
from coordinator.store.folder import Store
from coordinator.store.own_rows import PARTS, OwnRows, digests, split_digests
from edge_sdk.common.readers.admission import Added, Admitted
from edge_sdk.common.readers.lines import OnBadRow
from edge_sdk.common.readers.sources import Source, read
from edge_sdk.common.storage.files import StrPath
from protocol.arrays import Ints, Mask
from protocol.errors import InvalidInput, NotFound, WrongState
from protocol.model.encoder import Flows

MOST_REMOVED = 500_000  # distinct rows, whose digests one receipt can hold


def add(
    store: Store,
    source: Source,
    label: str | None,
    alerts: Sequence[StrPath],
    on_bad_row: OnBadRow,
    again: bool,
) -> Added:
    admitted, parts, rows = Admitted(store.excluded_classes(), on_bad_row), [], 0
    for flows, labels in admitted.read(source, store.model, label, alerts):
        parts.append(Flows(flows.numbers, flows.words, labels.astype(object)))
        _within_limit(rows := rows + len(flows))
    if not rows:
        return admitted.report(0)
    flows, copies = distinct(Flows.concatenate(parts))
    with store.database.transaction():
        live = ~np.isin(flows.labels.astype(np.int64), store.excluded_classes())
        removed = live & _was_removed(store, flows, again)
        left_out = {"forgotten": int(copies[~live].sum()), "withdrawn": int(copies[removed].sum())}
        flows, copies = flows[live & ~removed], copies[live & ~removed]
        held = [store.own_rows[part] for part in PARTS]
        is_seed = _seed_part(store, flows, held)
        merged = [
            _merged(store, old, flows[side], copies[side])
            for old, side in zip(held, (is_seed, ~is_seed), strict=True)
        ]
        _within_limit(sum(len(part.labels) for part in merged))
        store.own_rows["seed"], store.own_rows["validation"] = merged
    new = sum(sum(p.copies) for p in merged) - sum(sum(p.copies) for p in held)
    return admitted.report(new, **left_out)


def digests_in(store: Store, source: Source) -> bytes:
    """Of those among the source's rows that the coordinator holds."""
    secret = store.config.secret
    held = {digest for part in PARTS for digest in digests(store.own_rows[part].flows, secret)}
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
    doomed = split_digests(joined)
    whatever_is_left |= not family_of(store.network).needs_own_rows
    for part in PARTS:
        rows = store.own_rows[part]
        held = digests(rows.flows, store.config.secret)
        left = rows.only(np.array([each not in doomed for each in held], bool))
        if len(set(left.labels) - set(store.excluded_classes())) < 2 and not whatever_is_left:
            raise WrongState(
                f"that would leave the {part} rows with under two classes; `data add` others first"
            )
        store.own_rows[part] = left
    store.own_rows.start_generation()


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
    """Copies count within a source, so a second reading adds none."""
    both = Flows.concatenate([old.flows, flows])
    labels = np.array([*old.labels, *flows.labels], np.int64)
    first: dict[tuple[bytes, int], int] = {}
    keys = zip(digests(both, store.config.secret), labels.tolist(), strict=True)
    places = [first.setdefault(key, place) for place, key in enumerate(keys)]
    most = np.zeros(len(both), np.int64)
    np.maximum.at(most, places, [*old.copies, *copies])
    return OwnRows.counted(both[most > 0], labels[most > 0], most[most > 0])
