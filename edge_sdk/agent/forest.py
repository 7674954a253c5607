"""The device's part in a forest: count its rows, or only what has changed."""

from collections.abc import Callable
from functools import partial

import numpy as np

from edge_sdk.store import erasing, sample
from edge_sdk.store.folder import DeviceStore
from edge_sdk.store.rows import Pages
from protocol.model.manifest import Model
from protocol.model.statistics import PackedStatistics
from protocol.origins import Clock
from protocol.wire.steps import Tallied, Tally


def tally(store: DeviceStore, model: Model, step: Tally, excluded: list[int]) -> Tallied:
    encoder, rows = step.encoder or model.encoder, store.rows

    def count(pages: Callable[[int], Pages]) -> PackedStatistics:
        by_class = (
            (
                (encoder.encode(flows).astype(np.int64), copies)
                for flows, copies in (() if label in excluded else pages(label))
            )
            for label in range(len(model.classes.names))
        )
        return PackedStatistics.count(by_class, encoder.leaves, str(store.folder))

    with store.database.transaction(rehearsal=step.without is not None):
        if step.without:
            erasing.erase(store, step.without, Clock.at(step.without.asked))
        if step.recount:
            return Tallied(count(partial(rows.counted_by, step.number)), False, step.number)
        number = rows.tallies.begin()
        if model.encoder.forest:
            sample.keep_only_for(store, {number, *step.held})
        if step.known and count(partial(rows.counted_by, step.number)).digest() == step.known:
            return Tallied(count(partial(rows.changes_since, step.number)), True, number)
        return Tallied(count(partial(rows.counted_by, number)), False, number)
