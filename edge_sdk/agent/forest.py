"""The device's part in a forest: grow trees, count its rows, and report what has changed."""

from collections.abc import Iterator

import msgspec
import numpy as np

from edge_sdk.common.learning import trees
from edge_sdk.store.folder import DeviceStore, Reported
from protocol.arrays import Ints
from protocol.crypto.keys import sha256
from protocol.model.encoder import Flows
from protocol.model.manifest import Model
from protocol.model.statistics import PackedStatistics
from protocol.wire.steps import Grow, Grown, Tallied, Tally

_MOST_COMPARED = 100_000  # cells; working out the change of more takes too much memory


def grow(store: DeviceStore, model: Model, step: Grow, excluded: list[int]) -> Grown:
    """No tree, if it has no row to train on."""
    with store.database.transaction():
        counts = store.rows.counts(len(model.classes.names), training_only=True)
        held = [label for label, rows in enumerate(counts) if rows and label not in excluded]
        samples = (store.rows.sample(c, trees.MOST_ROWS // len(held), held_out=False) for c in held)
        by_class = [Flows.concatenate(list(pages)) for pages in samples]
    schema = model.encoder.schema
    return Grown(trees.grow(schema, by_class, step.trees, step.seed) if held else [], held)


def tally(store: DeviceStore, model: Model, step: Tally, excluded: list[int]) -> Tallied:
    encoder, side = step.encoder or model.encoder, False if step.training_only else None

    def pages(label: int) -> Iterator[tuple[Ints, Ints]]:
        for flows, copies in () if label in excluded else store.rows.pages(label, held_out=side):
            yield encoder.encode(flows).astype(np.int64), copies

    with store.database.transaction():
        by_class = map(pages, range(len(model.classes.names)))
        packed = PackedStatistics.count(by_class, encoder.leaves, str(store.folder))
        last = store.reported.get("reported")
        store.reported["reported"] = Reported(
            packed,
            sha256(msgspec.msgpack.encode(encoder)).hex(),
            [pending.withdrawal.id for pending in store.withdrawals.values()],
        )
    is_small = last and max(packed.size, last.packed.size) <= _MOST_COMPARED
    if last and is_small and (earlier := last.packed.unpack()).digest() == step.known:
        return Tallied((packed.unpack() - earlier).pack(), is_change=True)
    return Tallied(packed, is_change=False)
