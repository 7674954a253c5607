"""What a model says of each flow, as `detect` prints it."""

import hashlib
from collections.abc import Iterable, Sequence
from itertools import repeat
from typing import Any

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from edge_sdk.common.learning.inference import answers_to
from edge_sdk.common.readers.flows import Batch
from edge_sdk.common.readers.origins import RawOrigin
from edge_sdk.common.readers.tables.cells import mapped
from edge_sdk.common.storage.layout import packed
from edge_sdk.detection.explaining import Reason, reasons
from edge_sdk.store.site_model import SiteModel
from protocol.arrays import Floats
from protocol.model.encoder import Flows
from protocol.model.manifest import Model

UNFAMILIAR = "unfamiliar"  # in place of a class
_UNFED = hashlib.blake2b(digest_size=8)


class Detection(Struct, frozen=True, rename={"label": "class"}, omit_defaults=True, gc=False):
    line: int  # in the file, or the place among the given flows, from 1
    label: str
    score: float  # the probability that the flow is an attack of any class
    alert: bool
    model: str
    id: str  # a digest of its features, by which `label` finds it
    # Where the file has them:
    time: str | None = None
    src_ip: str | None = None
    src_port: int | None = None
    dest_ip: str | None = None
    dest_port: int | None = None
    flow_id: str | None = None  # the sensor's own
    because: list[Reason] | None = None  # if it was asked for
    device: str | None = None  # unless its database cannot be opened
    labelled: bool = False  # as benign, by `label`, and so no alert whatever its score
    fleet_class: str | None = None  # what the fleet's model says, if the site's correction differs
    unseen_pairs: int | None = None  # of leaves, if it is an alert for being unfamiliar
    # Where alerts are grouped, and this is the first of its group:
    count: int | None = None
    last_time: str | None = None
    ids: list[str] | None = None  # if they differ


def answers(
    model: Model,
    site: SiteModel | None,
    batch: Batch,
    inputs: Floats,
    device: str | None,
    threads: int,
) -> list[Detection]:
    """By the column, which is quicker than by the flow."""
    names, benign = model.classes.names, model.classes.benign
    given, scores = map(list, zip(*answers_to(model, inputs, threads), strict=True))
    overruled: list[str | None] = [None] * len(given)
    for place, corrected in (site.changes(inputs, np.array(given)) if site else {}).items():
        overruled[place] = names[given[place]]
        given[place], scores[place] = corrected
    origins = batch.origins or [RawOrigin()] * len(batch.lines)
    times, sources, source_ports, destinations, ports, flow_ids, _ = zip(*origins, strict=True)
    fields: list[Iterable[Any]] = [
        batch.lines,
        map(names.__getitem__, given),
        [round(score * 1e4) / 1e4 for score in scores],
        [index not in benign for index in given],
        repeat(str(model.version)),
        _ids(batch.flows),
        _or_none(times),
        _or_none(sources),
        mapped(_port, source_ports),
        _or_none(destinations),
        mapped(_port, ports),
        _or_none(flow_ids),
        repeat(None),
        repeat(device),
        repeat(False),
        overruled,
    ]
    return list(map(Detection, *fields))


def flag_unfamiliar(found: list[Detection], site: SiteModel, inputs: Floats) -> None:
    """An alert of a class stays one of that class."""
    unseen = site.unseen(inputs)
    for place in np.flatnonzero(unseen > site.limit).tolist():
        if not found[place].alert:
            pairs = int(unseen[place])
            found[place] = replace(found[place], label=UNFAMILIAR, alert=True, unseen_pairs=pairs)


def _or_none(cells: Sequence[str]) -> Sequence[str | None]:
    return cells if all(cells) else [cell or None for cell in cells]


def _port(cell: str) -> int | None:
    return int(cell) if cell.isdecimal() and len(cell) <= 5 else None


def add_reasons(
    found: list[Detection],
    places: list[int],
    model: Model,
    site: SiteModel | None,
    batch: Batch,
    threads: int,
) -> None:
    """For those answers that are the model's own, or its correction's."""
    places = [p for p in places if not (found[p].labelled or found[p].unseen_pairs)]
    for is_corrected in {found[place].fleet_class is not None for place in places}:
        some = [p for p in places if (found[p].fleet_class is not None) == is_corrected]
        weights = site.weights if site and is_corrected else model.weights
        given = np.array([model.classes.names.index(found[place].label) for place in some])
        why = reasons(model, weights, batch.flows[np.array(some)], given, _sensor(batch), threads)
        for place, because in zip(some, why, strict=True):
            found[place] = replace(found[place], because=because)


def _sensor(batch: Batch) -> str:
    """Only Suricata says whether it alerted, and only a sensor gives a flow an id."""
    origin = batch.origins[0] if batch.origins else RawOrigin()
    return "suricata" if origin.alerted else "zeek" if origin.flow_id else ""


def _ids(flows: Flows) -> list[str]:
    ids = []
    for numbers, words in packed(flows):
        digest = _UNFED.copy()  # quicker than a new one
        digest.update(numbers + words)
        ids.append(digest.hexdigest())
    return ids
