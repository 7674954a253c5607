"""The device's part in the `exact` model: count its rows, and report what has changed."""

from collections.abc import Iterator

import msgspec
import numpy as np

from edge_sdk.store import DeviceStore, Reported
from protocol.arrays import Ints
from protocol.encoder import Encoder
from protocol.keys import sha256
from protocol.statistics import Statistics
from protocol.steps import Tallied


def tally(
    store: DeviceStore, encoder: Encoder, classes: int, excluded: list[int], known: bytes
) -> Tallied:
    def pages(label: int) -> Iterator[tuple[Ints, Ints]]:
        for flows, copies in () if label in excluded else store.rows.pages(label):
            yield encoder.encode(flows).astype(np.int64), copies

    with store.database.transaction():
        now = Statistics.count(map(pages, range(classes)), encoder.leaves)
        sheet, last = now.sheet(), store.reported.get("reported")
        store.reported["reported"] = Reported(
            sheet,
            sha256(msgspec.msgpack.encode(encoder)).hex(),
            [pending.withdrawal.id for pending in store.withdrawals.values()],
        )
    if last and (earlier := last.sheet.open()).digest() == known:
        return Tallied((now - earlier).sheet(), is_change=True)
    return Tallied(sheet, is_change=False)
