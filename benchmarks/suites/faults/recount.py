"""Are a forest's counts and the sites' scores what the devices' rows give?"""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from coordinator.store.folder import Store
from edge_sdk.store.folder import DeviceStore
from protocol.arrays import Ints
from protocol.model.encoder import Flows
from protocol.model.manifest import Model
from protocol.model.statistics import Statistics
from protocol.wire.steps import MOST_JUDGED, Cell

Snapshot = list[list[tuple[Flows, Ints]]]  # by class, pages of rows and their copies


def snapshot(device: DeviceStore, classes: int) -> Snapshot:
    return [list(device.rows.pages(label, held_out=False)) for label in range(classes)]


def miscounted_statistics(store: Store, past: Mapping[str, Sequence[Snapshot]]) -> int:
    """A device that missed a run may be counted as of any of its `past` states, but no mixture."""
    ledger, model = store.ledger, store.model
    draft, classes = ledger.draft(), len(model.classes.names)
    owners, errors = ledger.statistics(draft), 0
    for member in store.members.values():
        if owned := owners.get(member.pseudonym):
            states = (_count(rows, model) for rows in reversed(past.get(member.name, [])))
            errors += owned.packed.digest() not in (each.pack().digest() for each in states)
    totals = ledger.totals(draft, classes)
    rest = Statistics.total(totals, (owned.weighted() * -1 for owned in owners.values()))
    return errors + bool(len(rest.cells))


def misjudged(cells: Sequence[Cell], device: DeviceStore, model: Model) -> bool:
    """Each held-back row has to be judged once."""
    judged, held = Counter[int](), Counter[int]()
    for cell in cells:
        judged[cell.label] += cell.rows
    for label in model.classes.live:
        pages = device.rows.pages(label, held_out=True)
        held[label] = min(MOST_JUDGED, sum(len(flows) for flows, _ in pages))
    return judged != held


def _count(rows: Snapshot, model: Model) -> Statistics:
    encoder, live = model.encoder, model.classes.live
    by_class = (
        ((encoder.encode(flows).astype(np.int64), copies) for flows, copies in pages)
        for pages in (pages * (label in live) for label, pages in enumerate(rows))
    )
    return Statistics.count(by_class, encoder.leaves)
