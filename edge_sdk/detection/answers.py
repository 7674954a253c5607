"""What a model says of each flow, as `detect` prints it."""

import hashlib
from collections.abc import Iterable, Sequence
from itertools import compress, count, repeat
from typing import Any, TypeVar

import msgspec
import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from edge_sdk.common.learning.inference import answers_to
from edge_sdk.common.readers.flows import Batch
from edge_sdk.common.readers.origins import RawOrigin
from edge_sdk.common.readers.sensors.connections import CATEGORICAL
from edge_sdk.common.readers.tables.cells import mapped
from edge_sdk.detection.explaining import Reason, reasons
from edge_sdk.store.adding import labelled_benign
from edge_sdk.store.folder import DeviceStore
from edge_sdk.store.silences import Matcher
from edge_sdk.store.site_model import SiteModel
from protocol.arrays import Floats
from protocol.model.encoder import Flows
from protocol.model.manifest import Model
from protocol.settings import UNFAMILIAR

T = TypeVar("T")
_Key = tuple[Any, ...]  # a flow's numbers as bytes, and then each of its words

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
    silenced: bool = False  # and so no alert
    protocol: str | None = None


class Answers:
    """Of a batch. They become objects only when asked for, since most flows are never reported."""

    def __init__(
        self, model: Model, site: SiteModel | None, batch: Batch, device: str | None, threads: int
    ) -> None:
        self.model, self.site, self.batch, self.device = model, site, batch, device
        self.origins, self.threads = batch.origins or [RawOrigin()] * len(batch.lines), threads
        names, benign = model.classes.names, model.classes.benign
        # Scans and floods are mostly equal flows, so each distinct one is answered once.
        self._keys, self._copies, flows = _distinct(batch.flows)
        self._inputs = model.encoder.encode(flows)
        given, scores = map(list, zip(*answers_to(model, self._inputs, threads), strict=True))
        overruled = {}
        for row, corrected in (site.changes(self._inputs, np.array(given)) if site else {}).items():
            overruled[row] = names[given[row]]
            given[row], scores[row] = corrected
        self.scores = self._for_each(scores)
        self.labels = self._for_each([names[index] for index in given])
        self.alerts = set(compress(count(), self._for_each([i not in benign for i in given])))
        self.fleet_labels = {  # where the site's correction differs
            place: overruled[row]
            for place, row in (enumerate(self._copies) if overruled else ())
            if row in overruled
        }
        self.unseen: dict[int, int] = {}  # pairs of leaves, of unfamiliar flows
        self.labelled, self.silenced = set[int](), dict[int, str]()

    @property
    def inputs(self) -> Floats:
        return self._inputs[self._copies]

    def _for_each(self, distinct: list[T]) -> list[T]:
        return list(map(distinct.__getitem__, self._copies))

    def flag_unfamiliar(self, site: SiteModel, limit: float) -> None:
        """An alert of a class stays one of that class."""
        places = np.delete(np.arange(len(self.labels)), list(self.alerts))
        unseen = site.unseen(self.inputs[places])
        for place, pairs in np.column_stack([places, unseen])[unseen > limit].tolist():
            self.labels[place], self.unseen[place] = UNFAMILIAR, pairs
        self.alerts.update(self.unseen)

    def overrule(self, store: DeviceStore) -> None:
        """A person's word counts at once, whatever the model and the correction make of it."""
        if places := sorted(self.alerts.union(self.fleet_labels)):
            flows = self.batch.flows
            flows = flows if len(places) == len(flows) else flows[np.array(places)]
            names = labelled_benign(store, flows, self.model.classes)
            for place, name in compress(zip(places, names, strict=True), names):
                self.labels[place] = str(name)
                self.labelled.add(place)
            self.alerts -= self.labelled

    def silence(self, matcher: Matcher) -> None:
        for place in self.alerts if matcher.silences else ():
            for silence in matcher.covering(self.origins[place]):
                if silence.label in (None, self.labels[place]):
                    self.silenced[place] = silence.id
        self.alerts.difference_update(self.silenced)

    def detections(self, places: Sequence[int] | None = None) -> list[Detection]:
        """Of these flows, or of all. By the column, which is quicker than by the flow."""
        flows = self.batch.flows if places is None else self.batch.flows[np.array(places, int)]
        chosen = range(len(flows)) if places is None else places
        if not chosen:
            return []

        def picked(column: list[T]) -> list[T]:
            return column if places is None else list(map(column.__getitem__, places))

        origins = zip(*picked(self.origins), strict=True)
        times, sources, source_ports, destinations, ports, flow_ids, _ = origins
        fields: list[Iterable[Any]] = [
            picked(self.batch.lines),
            picked(self.labels),
            mapped(lambda score: round(score * 1e4) / 1e4, picked(self.scores)),
            map(self.alerts.__contains__, chosen),
            repeat(str(self.model.version)),
            mapped(lambda row: _id(self._keys[row]), picked(self._copies)),
            _or_none(times),
            _or_none(sources),
            mapped(_port, source_ports),
            _or_none(destinations),
            mapped(_port, ports),
            _or_none(flow_ids),
            repeat(None),
            repeat(self.device),
            map(self.labelled.__contains__, chosen),
            map(self.fleet_labels.get, chosen),
            map(self.unseen.get, chosen),
            *[repeat(None)] * 3,
            map(self.silenced.__contains__, chosen),
            protocols(self.model, flows),
        ]
        return list(map(Detection, *fields))

    def explained(self, found: list[Detection], places: list[int]) -> list[Detection]:
        """`found` are those at `places`. Only the model's and the correction's have reasons."""
        model, because = self.model, dict[int, list[Reason]]()
        own = [place for place in places if place not in self.labelled and place not in self.unseen]
        for is_corrected in {place in self.fleet_labels for place in own}:
            some = [place for place in own if (place in self.fleet_labels) == is_corrected]
            weights = self.site.weights if self.site and is_corrected else model.weights
            given = np.array([model.classes.names.index(self.labels[place]) for place in some])
            flows, sensor = self.batch.flows[np.array(some)], _sensor(self.batch)
            why = reasons(model, weights, flows, given, sensor, self.threads)
            because.update(zip(some, why, strict=True))
        return [replace(d, because=because.get(p)) for d, p in zip(found, places, strict=True)]


def protocols(model: Model, flows: Flows) -> Sequence[str | None]:
    """Those of a fleet that reads sensors. Other tables may mean anything by the word."""
    categorical = model.encoder.schema.categorical
    if categorical != CATEGORICAL:
        return [None] * len(flows)
    return list(flows.words[:, categorical.index("protocol")].tolist())


def _or_none(cells: Sequence[str]) -> Sequence[str | None]:
    return cells if all(cells) else [cell or None for cell in cells]


def _port(cell: str) -> int | None:
    return int(cell) if cell.isdecimal() and len(cell) <= 5 else None


def _sensor(batch: Batch) -> str:
    """Only Suricata says whether it alerted, and only a sensor gives a flow an id."""
    origin = batch.origins[0] if batch.origins else RawOrigin()
    return "suricata" if origin.alerted else "zeek" if origin.flow_id else ""


def _distinct(flows: Flows) -> tuple[list[_Key], list[int], Flows]:
    """Their keys, which of them each flow is, and the flows themselves."""
    numbers = np.ascontiguousarray(flows.numbers, "<f4")
    rows = numbers.view(f"V{4 * numbers.shape[1]}").ravel().tolist()
    keys = list(zip(rows or repeat(b"", len(flows)), *flows.words.T.tolist(), strict=True))
    last = dict(zip(keys, count()))
    copies = list(map(dict(zip(last, count())).__getitem__, keys))
    return list(last), copies, flows[np.array(list(last.values()))]


def _id(key: _Key) -> str:
    digest = _UNFED.copy()  # quicker than a new one
    digest.update(key[0] + msgspec.msgpack.encode(key[1:]))
    return digest.hexdigest()
