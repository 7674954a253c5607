"""After the faults: did each update and each row count once, and is an erased host gone?"""

import ipaddress
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from benchmarks.witness import Sent
from coordinator.store.folder import Store
from edge_sdk.common.readers.flows import Batch
from edge_sdk.common.readers.labels import classified
from edge_sdk.store import adding
from edge_sdk.store.folder import DeviceStore
from protocol.arrays import Floats, Ints
from protocol.model.encoder import Flows
from protocol.model.manifest import Model
from protocol.model.statistics import Statistics
from protocol.wire.steps import MOST_JUDGED, Cell

_NOISE = 1e-3
Snapshot = list[list[tuple[Flows, Ints]]]  # by class, pages of rows and their copies
_FLOWS = 50


def miscounted(
    growth: Mapping[str, Floats],
    sent: list[tuple[str, Sent]],
    rows: Mapping[str, float],
    own_rows: float,
    rounds: int,
) -> int:
    """`growth` is what a run added to each device's entry.

    A device's updates are linearly independent, so least squares finds the weight that each got.
    """
    errors, weights = 0, dict[bytes, Counter[str]]()
    for name, grown in growth.items():
        updates = list({each.delta: each for device, each in sent if device == name}.values())
        basis = np.zeros((len(grown), len(updates)))
        for place, update in enumerate(updates):
            basis[:, place] = update.delta.decode(len(grown))
        found = np.linalg.lstsq(basis, grown)[0]
        errors += np.linalg.norm(basis @ found - grown) > _NOISE * np.linalg.norm(grown)
        for update, weight in zip(updates, found, strict=True):
            if abs(weight) > _NOISE:
                in_round = weights.setdefault(update.start, Counter())
                errors += name in in_round
                in_round[name] += weight
    for in_round in weights.values():
        everyone = own_rows**0.5 + sum(rows[name] ** 0.5 for name in in_round)
        # Clipping may lower a weight, but nothing may raise it.
        errors += sum(w > rows[name] ** 0.5 / everyone + _NOISE for name, w in in_round.items())
    return int(errors) + abs(len(weights) - rounds)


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
        for pages in (pages if label in live else [] for label, pages in enumerate(rows))
    )
    return Statistics.count(by_class, encoder.leaves)


def host_flows(like: Flows, number: int) -> tuple[str, Flows]:
    """With features that no other flow has. Sixteen bytes do not turn up in a file by chance."""
    host, flows = ipaddress.ip_address("2001:db8:5eed:f00d::") + number, like[:_FLOWS]
    origins = np.array([(0, host.packed, bytes([192, 0, 2, 1]))] * len(flows), object)
    return str(host), Flows(flows.numbers + number + 1, flows.words, flows.labels, origins)


def give(device: DeviceStore, flows: Flows) -> None:
    if model := device.model():
        batch = classified(Batch("", flows, list(range(len(flows)))), model.classes)
        adding.admit(device, lambda: model, model.classes.names, [batch], again=False, relabel=True)


def holds(folder: Path, host: str) -> bool:
    spellings = host.encode(), ipaddress.ip_address(host).packed
    files = (path.read_bytes() for path in folder.rglob("*") if path.is_file())
    return any(each in stored for stored in files for each in spellings)
