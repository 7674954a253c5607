"""Run a device's newest model over batches of flows, and remember what was reported."""

import logging
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Literal

import numpy as np
from msgspec.structs import replace

from edge_sdk.common.readers.flows import Batch
from edge_sdk.common.readers.lines import OnBadRow
from edge_sdk.common.readers.sources import Source, read
from edge_sdk.common.storage.files import StrPath
from edge_sdk.detection import following, grouping
from edge_sdk.detection.answers import Detection, add_reasons, answers
from edge_sdk.store import alert_counts
from edge_sdk.store.corrections import labelled_benign
from edge_sdk.store.folder import DeviceStore, Limits, model_without_database
from edge_sdk.store.journal import Journal
from protocol.errors import InvalidInput, RescindError, StorageFault
from protocol.model.encoder import Flows
from protocol.model.manifest import Model

log = logging.getLogger("rescind.device")


@dataclass(frozen=True)
class Wanted:
    keep: Literal["all", "alerts"] | None  # for `label`
    explain: bool = False
    group: float | None = None  # seconds

    @classmethod
    def of(cls, keep_benign: bool, explain: bool, group: float | None) -> "Wanted":
        return cls("all" if keep_benign else "alerts", explain, group)


class Detector:
    """It goes on without the device's databases, as it must on a full disk."""

    def __init__(
        self, folder: Path, store: Callable[[], DeviceStore], model: Callable[[], Model]
    ) -> None:
        self._folder, self._store, self._model = folder, store, model
        self._warned = False

    def detect(self, source: Source, on_bad_row: OnBadRow, wanted: Wanted) -> Iterator[Detection]:
        batches = read(source, self._in_service()[0].encoder.schema, on_bad_row)
        found = self._detections(batches, wanted)
        return found if wanted.group is None else grouping.Groups(wanted.group).fold(found)

    def follow(
        self, file: StrPath, stop: threading.Event, on_bad_row: OnBadRow, wanted: Wanted
    ) -> Iterator[Detection]:
        if (schema := self._in_service()[0].encoder.schema).shape:
            raise InvalidInput("this fleet takes .npz files of arrays, which cannot be followed")

        def batches(journal: Journal | None, stop: threading.Event) -> Iterator[Batch]:
            if os.fspath(file) == following.STANDARD_INPUT:
                return following.from_standard_input(schema, stop, on_bad_row)
            return following.from_log(Path(file), schema, self._folder, journal, stop, on_bad_row)

        if wanted.group is None:
            return self._detections(batches(self._journal, stop), wanted)
        groups = grouping.Groups(wanted.group)
        journal = self._journal and self._journal.saving_places_by(groups.once_reported)
        arriving = grouping.with_pauses(partial(batches, journal), stop)
        return groups.fold_live(self._detections(each, wanted) for each in arriving)

    def _detections(self, batches: Iterable[Batch], wanted: Wanted) -> Iterator[Detection]:
        for batch in batches:
            if len(batch.flows):
                yield from self._answer(batch, wanted)

    def _answer(self, batch: Batch, wanted: Wanted) -> list[Detection]:
        model, limits, store = self._in_service()
        found = answers(model, batch, store.profile.name if store else None, limits.threads)
        if store:
            with self._going_on():
                _overrule(found, batch.flows, model, store)
        kept = [place for place, each in enumerate(found) if wanted.keep == "all" or each.alert]
        if wanted.explain and (decided := [place for place in kept if not found[place].labelled]):
            add_reasons(found, decided, model, batch, limits.threads)
        if store and kept and (wanted.keep or limits.share_alerts) and (journal := self._journal):
            with self._going_on(), journal.database.transaction():
                if wanted.keep:
                    _remember(journal, found, kept, batch, store)
                if limits.share_alerts:
                    alert_counts.add(journal, store, [each.label for each in found if each.alert])
        return found

    def _in_service(self) -> tuple[Model, Limits, DeviceStore | None]:
        with suppress(StorageFault):
            return self._model(), self._store().limits, self._store()
        return model_without_database(self._folder), Limits(), None

    @cached_property
    def _journal(self) -> Journal | None:
        with self._going_on():
            return Journal(self._folder)
        return None

    @contextmanager
    def _going_on(self) -> Iterator[None]:
        try:
            yield
        except (RescindError, OSError) as error:
            if not self._warned:
                log.warning("detection goes on, but remembers no flows and no place: %s", error)
            self._warned = True


def _overrule(found: list[Detection], flows: Flows, model: Model, store: DeviceStore) -> None:
    """A person's word counts at once, though the model learns of it only in the next run."""
    if alerts := [place for place, each in enumerate(found) if each.alert]:
        names = labelled_benign(store, flows[np.array(alerts)], model.classes)
        for place, name in zip(alerts, names, strict=True):
            if name:
                found[place] = replace(found[place], label=name, alert=False, labelled=True)


def _remember(
    journal: Journal, found: list[Detection], kept: list[int], batch: Batch, store: DeviceStore
) -> None:
    for alerted in (True, False):
        if places := [place for place in kept if found[place].alert == alerted]:
            origins = [batch.origins[place] for place in places] if batch.origins else []
            flows = Batch(batch.source, batch.flows[np.array(places)], [], origins).placed()
            ids = [found[place].id for place in places]
            journal.remember(ids, flows, store.screen, alerted=alerted)
