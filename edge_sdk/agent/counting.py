"""The device's part in the `exact` model: count its rows, and report what has changed."""

from collections.abc import Iterator

import msgspec
import numpy as np

from edge_sdk.store.folder import DeviceStore, Reported
from protocol.arrays import Ints
from protocol.crypto.keys import sha256
from protocol.model.encoder import Encoder
from protocol.model.statistics import Statistics
from protocol.wire.steps import Tallied


def tally(
    store: DeviceStore, encoder: Encoder, classes: int, excluded: list[int], known: bytes
) -> Tallied:
    def pages(label: int) -> Iterator[tuple[Ints, Ints]]:
        for flows, copies in () if label in excluded else store.rows.pages(label):
            yield encoder.encode(flows).astype(np.int64), copies

    with store.database.transaction():
        now = Statistics.count(map(pages, range(classes)), encoder.leaves)
        packed, last = now.pack(), store.reported.get("reported")
        store.reported["reported"] = Reported(
            packed,
            sha256(msgspec.msgpack.encode(encoder)).hex(),
            [pending.withdrawal.id for pending in store.withdrawals.values()],
        )
    if last and (earlier := last.packed.unpack()).digest() == known:
        return Tallied((now - earlier).pack(), is_change=True)
    return Tallied(packed, is_change=False)
