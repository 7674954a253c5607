"""Run a device's newest model over batches of flows, and remember what was reported."""

import hashlib
import logging
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from edge_sdk.common.learning.inference import attack_scores, decide, probabilities
from edge_sdk.common.readers.flows import Batch
from edge_sdk.common.readers.lines import OnBadRow
from edge_sdk.common.readers.origins import Origin
from edge_sdk.common.storage.files import StrPath
from edge_sdk.common.storage.layout import packed
from edge_sdk.detection import following
from edge_sdk.detection.explaining import Reason, reasons
from edge_sdk.store.journal import Journal, Screen
from protocol.errors import InvalidInput, RescindError
from protocol.model.encoder import Flows, Schema
from protocol.model.manifest import Model


class Detection(Struct, frozen=True, rename={"label": "class"}, omit_defaults=True):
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


def detect(model: Model, batch: Batch, threads: int = 1) -> list[Detection]:
    if not len(batch.flows):
        return []
    classes, version = model.classes, str(model.version)
    chances = probabilities(model, batch.flows, threads)
    return [
        Detection(
            line,
            classes.names[index],
            score,
            index not in classes.benign,
            version,
            hashlib.blake2b(numbers + words, digest_size=8).hexdigest(),
            origin.time or None,
            origin.src_ip or None,
            _port(origin.src_port),
            origin.dest_ip or None,
            _port(origin.dest_port),
            origin.flow_id or None,
        )
        for line, index, score, (numbers, words), origin in zip(
            batch.lines,
            decide(chances, classes, model.description.threshold).tolist(),
            attack_scores(chances, classes).round(4).tolist(),
            packed(batch.flows),
            batch.origins or [Origin()] * len(batch.lines),
            strict=True,
        )
    ]


def _explain(
    found: list[Detection], places: list[int], model: Model, batch: Batch, threads: int
) -> None:
    given = np.array([model.classes.names.index(found[place].label) for place in places])
    why = reasons(model, batch.flows[np.array(places)], given, _sensor(batch), threads)
    for place, because in zip(places, why, strict=True):
        found[place] = replace(found[place], because=because)


def _placed(batch: Batch, kept: list[int]) -> Flows:
    origins = [batch.origins[place] for place in kept] if batch.origins else []
    return Batch(batch.source, batch.flows[np.array(kept)], [], origins).placed()


def _sensor(batch: Batch) -> str:
    """Only Suricata says whether it alerted, and only a sensor gives a flow an id."""
    origin = batch.origins[0] if batch.origins else Origin()
    return "suricata" if origin.alerted else "zeek" if origin.flow_id else ""


def _port(cell: str) -> int | None:
    return int(cell) if cell.isdecimal() and len(cell) <= 5 else None


log = logging.getLogger("rescind.device")


class Detector:
    def __init__(
        self, folder: Path, in_service: Callable[[], tuple[Model, int]], screen: Screen
    ) -> None:
        """`in_service` gives the model and its threads."""
        self._folder, self._in_service, self._screen = folder, in_service, screen
        self._warned = False

    @property
    def schema(self) -> Schema:
        return self._in_service()[0].encoder.schema

    def following(
        self, file: StrPath, stop: threading.Event, on_bad_row: OnBadRow
    ) -> Iterator[Batch]:
        if (schema := self.schema).shape:
            raise InvalidInput("this fleet takes .npz files of arrays, which cannot be followed")
        if os.fspath(file) == following.STANDARD_INPUT:
            return following.from_standard_input(schema, stop, on_bad_row)
        return following.from_log(Path(file), schema, self._folder, self._journal, stop, on_bad_row)

    def detections(
        self, batches: Iterable[Batch], keep: Literal["all", "alerts"] | None, explain: bool = False
    ) -> Iterator[Detection]:
        for batch in batches:
            model, threads = self._in_service()
            found = detect(model, batch, threads)
            kept = [place for place, each in enumerate(found) if keep == "all" or each.alert]
            if explain and kept:
                _explain(found, kept, model, batch, threads)
            if keep and kept and self._journal:
                try:
                    ids = [found[place].id for place in kept]
                    self._journal.remember(ids, _placed(batch, kept), self._screen)
                except RescindError as error:
                    self._go_on_despite(error)
            yield from found

    @cached_property
    def _journal(self) -> Journal | None:
        try:
            return Journal(self._folder)
        except (RescindError, OSError) as error:
            self._go_on_despite(error)
            return None

    def _go_on_despite(self, error: Exception) -> None:
        if not self._warned:
            log.warning("detection goes on, but remembers no flows and no place: %s", error)
        self._warned = True
