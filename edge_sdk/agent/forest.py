"""The device's part in a forest: count its rows, sign for that, and send only what has changed."""

from collections.abc import Callable
from functools import partial

import numpy as np

from edge_sdk.store import erasing, sample, witness
from edge_sdk.store.folder import DeviceStore
from edge_sdk.store.rows import Pages
from protocol.model.manifest import Model
from protocol.model.statistics import PackedStatistics
from protocol.origins import Clock
from protocol.receipts.inputs import Hasher, SignedInput, Statement, deletion_id
from protocol.wire.steps import Tallied, Tally


def tally(store: DeviceStore, model: Model, step: Tally, excluded: list[int]) -> Tallied:
    encoder, rows = step.encoder or model.encoder, store.rows

    def count(pages: Callable[[int], Pages], hasher: Hasher | None = None) -> PackedStatistics:
        by_class = (
            (
                (encoder.encode(flows).astype(np.int64), copies)
                for flows, copies in (() if label in excluded else pages(label))
            )
            for label in range(len(model.classes.names))
        )
        on_cells = hasher.update if hasher else None
        return PackedStatistics.count(by_class, encoder.leaves, str(store.folder), on_cells)

    with store.database.transaction(rehearsal=step.without is not None):
        if step.without:
            erasing.erase(store, step.without, Clock.at(step.without.asked))
        number = step.number if step.recount else rows.tallies.begin()
        if model.encoder.forest and not step.recount:
            sample.keep_only_for(store, {number, *step.held})
        counts = count(partial(rows.counted_by, number), hasher := Hasher(encoder))
        signed = sign(store, model, step, hasher) if step.serial and not step.without else None
        if step.known and not step.recount:
            if counts.digest() == step.known:
                return Tallied(count(lambda _: iter(())), True, number, signed)
            if count(partial(rows.counted_by, step.number)).digest() == step.known:
                return Tallied(
                    count(partial(rows.changes_since, step.number)), True, number, signed
                )
        return Tallied(counts, False, number, signed)


def sign(store: DeviceStore, model: Model, step: Tally, hasher: Hasher) -> SignedInput:
    deletions = witness.note_counting(store, model.version, step.serial, not hasher.labels)
    statement = Statement(step.device, step.serial, [], list(map(deletion_id, deletions)))
    return hasher.sign(store.identity, store.profile.fleet.id, model.classes.names, statement)
