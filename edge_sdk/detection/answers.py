"""What a model says of each flow, as `detect` prints it."""

import hashlib

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from edge_sdk.common.learning.inference import answers_to
from edge_sdk.common.readers.flows import Batch
from edge_sdk.common.readers.origins import Origin
from edge_sdk.common.storage.layout import packed
from edge_sdk.detection.explaining import Reason, reasons
from protocol.arrays import Floats
from protocol.model.manifest import Model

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
    unseen_pairs: int | None = None  # of leaves, if it is an alert for being unfamiliar
    # Where alerts are grouped, and this is the first of its group:
    count: int | None = None
    last_time: str | None = None
    ids: list[str] | None = None  # if they differ


def answers(
    model: Model, batch: Batch, inputs: Floats, device: str | None, threads: int
) -> list[Detection]:
    names, benign, version = model.classes.names, model.classes.benign, str(model.version)
    return [
        Detection(
            line,
            names[index],
            round(score * 1e4) / 1e4,
            index not in benign,
            version,
            _id(numbers + words),
            time or None,
            source or None,
            int(source_port) if source_port.isdecimal() and len(source_port) <= 5 else None,
            destination or None,
            int(port) if port.isdecimal() and len(port) <= 5 else None,
            flow_id or None,
            None,
            device,
        )
        for line, (index, score), (numbers, words), (
            time,
            source,
            source_port,
            destination,
            port,
            flow_id,
            _,
        ) in zip(
            batch.lines,
            answers_to(model, inputs, threads),
            packed(batch.flows),
            batch.origins or [Origin()] * len(batch.lines),
            strict=True,
        )
    ]


def add_reasons(
    found: list[Detection], places: list[int], model: Model, batch: Batch, threads: int
) -> None:
    """For those answers that are the model's own."""
    if not (places := [p for p in places if not (found[p].labelled or found[p].unseen_pairs)]):
        return
    given = np.array([model.classes.names.index(found[place].label) for place in places])
    why = reasons(model, batch.flows[np.array(places)], given, _sensor(batch), threads)
    for place, because in zip(places, why, strict=True):
        found[place] = replace(found[place], because=because)


def _sensor(batch: Batch) -> str:
    """Only Suricata says whether it alerted, and only a sensor gives a flow an id."""
    origin = batch.origins[0] if batch.origins else Origin()
    return "suricata" if origin.alerted else "zeek" if origin.flow_id else ""


def _id(features: bytes) -> str:
    digest = _UNFED.copy()  # quicker than a new one
    digest.update(features)
    return digest.hexdigest()
