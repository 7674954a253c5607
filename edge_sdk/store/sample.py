"""The rolling sample: ordinary flows that nobody has labelled, stored as benign rows.

The oldest roll out to make room, which is no deletion request. A model may still hold them, so
they stay searchable, and count in a recount, until the coordinator keeps no tally that has them.
"""

import itertools
from collections import Counter
from collections.abc import Iterable

import numpy as np
from msgspec import Struct

from edge_sdk.common.storage.database import Records
from edge_sdk.store.folder import DeviceStore
from edge_sdk.store.rows import ROLLED_OUT, origins_of
from protocol.model.encoder import Flows
from protocol.model.manifest import Classes

MOST_ROWS = 20_000  # distinct ones, as many as the site's baseline is fitted to
_MOST_COPIES = 2  # which make a row familiar
_MARKS_KEPT = 2  # so that an answer may be lost
_KEY = "sample"


class Sample(Struct):
    admissions: int = 0
    is_pinned: bool = False  # a network has trained on it, and forgets nothing by itself
    tallies: dict[bytes, set[int]] = {}  # that the coordinator may hold, by the latest marks


def state(store: DeviceStore) -> Sample:
    return Records(store.database, "meta", Sample).get(_KEY) or Sample()


def size(store: DeviceStore) -> int:
    if not state(store).admissions:
        return 0
    query = f"SELECT count(*) FROM rows WHERE sampled AND held_out < {ROLLED_OUT}"
    return int(store.database.execute(query)[0][0])


def admit(store: DeviceStore, pages: Iterable[Flows], classes: Classes) -> None:
    """Less the flows that were erased or withdrawn, and those whose features have a label."""
    with store.change() as device:
        if store.has_left or not (benign := [i for i in classes.benign if i in classes.live]):
            return
        (sample := state(store)).admissions += 1
        _save(store, sample)
        device.renew_mark()
        label = store.rows.names.register(classes.names)[benign[0]]
        for flows in pages:
            if sample.is_pinned and _excess(store) >= 0:
                break
            new = _still_wanted(store, flows, label, sample.admissions)
            with store.rows.staged([(new, np.full(len(new), benign[0]))], classes.names) as staged:
                store.rows.merge(
                    staged, with_origins=store.limits.origins, sampled=sample.admissions
                )
        make_room(store)


def make_room(store: DeviceStore) -> None:
    """Labelled rows come first, and then the flows that were seen last."""
    if (excess := _excess(store)) <= 0 or state(store).is_pinned:
        return
    database, until = store.database, store.rows.tallies.next
    with database.transaction():
        oldest = database.execute(
            f"SELECT digest FROM rows WHERE sampled AND held_out < {ROLLED_OUT} "
            "ORDER BY sampled, digest LIMIT ?",
            excess,
        )
        database.execute_many(
            f"INSERT INTO earlier_rows SELECT digest, label, since, {until}, copies FROM rows "
            f"WHERE digest = ? AND since < {until} AND NOT held_out",
            oldest,
        )
        database.execute_many(
            f"UPDATE rows SET held_out = held_out | {ROLLED_OUT} WHERE digest = ?", oldest
        )
        _delete_uncounted(store)


def pin(store: DeviceStore) -> None:
    if not state(store).is_pinned:
        with store.database.transaction():
            (sample := state(store)).is_pinned = True
            _save(store, sample)


def keep_only_for(store: DeviceStore, tallies: set[int]) -> None:
    """A forest is in service, and the coordinator holds no tallies but these.

    One that is restored from a backup holds others. The marks under which the device gave those
    are dropped with their rows, so it learns that an erasure can no longer search them.
    """
    sample, execute = state(store), store.database.execute
    if not (sample.admissions or sample.is_pinned):
        return
    mark, taught = store.state.mark, store.state.taught
    by_mark = sample.tallies or dict.fromkeys(taught[-1:], tallies)
    by_mark[mark] = by_mark.pop(mark, set()) | tallies
    sample.tallies, sample.is_pinned = dict(list(by_mark.items())[-_MARKS_KEPT:]), False
    _save(store, sample)
    needed = ", ".join(f"({number})" for number in set().union(*sample.tallies.values()))
    with store.database.transaction():
        execute(
            "DELETE FROM earlier_rows WHERE digest IN (SELECT digest FROM rows WHERE sampled) "
            f"AND NOT EXISTS (SELECT 1 FROM (VALUES {needed}) "
            "WHERE since <= column1 AND until > column1)"
        )
        _delete_uncounted(store)
    if sample.admissions:
        store.keep_marks(list(itertools.dropwhile(lambda m: m not in sample.tallies, taught)))


def _still_wanted(store: DeviceStore, flows: Flows, label: int, admission: int) -> Flows:
    """Rows that have their copies already only count as seen again."""
    rows, flows = store.rows, flows[~store.tombstones().refused(flows)]
    digests, copies, full = rows.digests(flows), Counter[bytes](), []
    for digest, held, is_ours in rows.under(
        digests, f"digest, copies, sampled AND label = {label} AND withdrawal = ''"
    ):
        copies[digest] += held if is_ours else _MOST_COPIES
        if is_ours and held >= _MOST_COPIES:
            full.append((admission, rows.tallies.next, digest))
    store.database.execute_many(
        f"UPDATE rows SET sampled = ?, held_out = held_out & ~{ROLLED_OUT}, since = "
        f"CASE WHEN held_out & {ROLLED_OUT} THEN ? ELSE since END WHERE digest = ?",
        full,
    )
    wanted = np.zeros(len(flows), bool)
    for place, (digest, origin) in enumerate(zip(digests, origins_of(flows), strict=True)):
        if copies[digest] < _MOST_COPIES and not rows.withdrawal_of(digest, origin):
            copies[digest] += 1
            wanted[place] = True
    return flows[wanted]


def _excess(store: DeviceStore) -> int:
    if not state(store).admissions:
        return 0
    return max(size(store) - MOST_ROWS, store.rows.distinct() - store.limits.rows)


def _delete_uncounted(store: DeviceStore) -> None:
    """One in quarantine is left to its withdrawal.

    They go one by one, since SQLite keeps in memory every page that a statement changes.
    """
    uncounted = store.database.execute(
        f"SELECT digest, label FROM rows WHERE sampled AND held_out & {ROLLED_OUT} "
        "AND withdrawal = '' AND digest NOT IN (SELECT digest FROM earlier_rows)"
    )
    store.database.execute_many("DELETE FROM rows WHERE digest = ? AND label = ?", uncounted)


def _save(store: DeviceStore, sample: Sample) -> None:
    Records(store.database, "meta", Sample)[_KEY] = sample
