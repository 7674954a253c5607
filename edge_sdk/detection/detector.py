"""Run a device's newest model over batches of flows, and remember what was reported."""

import itertools
import logging
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import Literal

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from edge_sdk.common.learning.inference import DETECTS_NOTHING, detects_nothing
from edge_sdk.common.readers.flows import Batch
from edge_sdk.common.readers.lines import OnBadRow
from edge_sdk.common.readers.plain import PlainReader
from edge_sdk.common.readers.sources import Source, read
from edge_sdk.common.storage.files import StrPath
from edge_sdk.detection import following, grouping, remembering
from edge_sdk.detection.answers import Detection, add_reasons, answers, flag_unfamiliar
from edge_sdk.detection.remembering import Answered
from edge_sdk.store.adding import labelled_benign
from edge_sdk.store.folder import DeviceStore, model_without_database
from edge_sdk.store.journal import Journal
from edge_sdk.store.site_model import SiteModel, site_model
from protocol.errors import InvalidInput, RescindError, StorageFault, WrongState
from protocol.model.encoder import Flows
from protocol.model.manifest import Model

_FORGETFUL, _NO_BASELINE = "remembers no flows and no place", "calls no flow unfamiliar"

log = logging.getLogger("rescind.device")


class Wanted(Struct, frozen=True):
    keep: Literal["all", "alerts"] | None  # for `label`
    explain: bool = False
    group: float | None = None  # seconds
    unfamiliar: bool = False

    @classmethod
    def of(
        cls, keep_benign: bool, explain: bool, group: float | None, unfamiliar: bool
    ) -> "Wanted":
        return cls("all" if keep_benign else "alerts", explain, group, unfamiliar)


class _Service(Struct, frozen=True):
    model: Model
    threads: int
    store: DeviceStore | None


class Detector:
    """It goes on without the device's databases, as it must on a full disk."""

    def __init__(
        self, folder: Path, store: Callable[[], DeviceStore], model: Callable[[], Model]
    ) -> None:
        self._folder, self._store, self._model = folder, store, model
        self._warned, self._threads_at = set[str](), (-1, 1)
        self._backlog = remembering.Backlog(self._write)
        self._plain: PlainReader | None = None
        self._site: SiteModel | None = None
        self._last_model: Model | None = None

    def score(self, given: Source, wanted: Wanted) -> list[Detection]:
        service, note = self._in_service(wanted), self._backlog.add
        schema, plain = service.model.encoder.schema, self._plain
        if plain is None or plain.schema is not schema:
            plain = self._plain = PlainReader(schema)
        if batch := plain.batch(given):
            return self._answer(batch, service, wanted, note)
        if isinstance(given, str | os.PathLike):
            raise InvalidInput("`score` takes mappings; for a file, use `detect`")
        answered = (self._answer(each, service, wanted, note) for each in read(given, schema))
        return list(itertools.chain.from_iterable(answered))

    def detect(self, source: Source, on_bad_row: OnBadRow, wanted: Wanted) -> Iterator[Detection]:
        batches = read(source, self._in_service(wanted).model.encoder.schema, on_bad_row)
        found = self._detections(batches, wanted)
        return found if wanted.group is None else grouping.Groups(wanted.group).fold(found)

    def follow(
        self, file: StrPath, stop: threading.Event, on_bad_row: OnBadRow, wanted: Wanted
    ) -> Iterator[Detection]:
        if (schema := self._in_service(wanted).model.encoder.schema).shape:
            raise InvalidInput("this fleet takes .npz files of arrays, which cannot be followed")

        def batches(journal: Journal | None, stop: threading.Event) -> Iterator[Batch]:
            if os.fspath(file) == following.STANDARD_INPUT:
                return following.from_standard_input(schema, stop, on_bad_row)
            return following.from_log(Path(file), schema, self._folder, journal, stop, on_bad_row)

        if wanted.group is None:
            return self._detections(batches(self._journal, stop), wanted)
        groups = grouping.Groups(wanted.group)
        journal = self._journal and self._journal.saving_cursors_by(groups.once_reported)
        arriving = grouping.with_pauses(partial(batches, journal), stop)
        return groups.fold_live(self._detections(each, wanted) for each in arriving)

    def _detections(self, batches: Iterable[Batch], wanted: Wanted) -> Iterator[Detection]:
        for batch in batches:
            yield from self._answer(batch, self._in_service(), wanted, lambda a: self._write([a]))

    def _answer(
        self, batch: Batch, service: _Service, wanted: Wanted, note: Callable[[Answered], None]
    ) -> list[Detection]:
        if not batch.lines:
            return []
        model, threads, store = service.model, service.threads, service.store
        inputs = model.encoder.encode(batch.flows)
        site = self._site_model(model, store) if store and model.encoder.forest else None
        found = answers(model, site, batch, inputs, store.profile.name if store else None, threads)
        if wanted.unfamiliar and site and site.can_tell_unfamiliar:
            flag_unfamiliar(found, site, inputs)
        elif wanted.unfamiliar:
            self._warn(_NO_BASELINE, "this site has too few benign rows; `rescind-edge add` more")
        if store and (
            alerts := [p for p, each in enumerate(found) if each.alert or each.fleet_class]
        ):
            try:
                _overrule(found, alerts, batch.flows, model, store)
            except RescindError as error:
                self._warn("labels silence no alert", error)
        kept = [place for place, each in enumerate(found) if wanted.keep == "all" or each.alert]
        if wanted.explain:
            add_reasons(found, kept, model, site, batch, threads)
        if store and kept and self._journal:
            note(Answered(batch, found, kept if wanted.keep else []))
        return list(found)  # the caller may change it while the backlog holds the other

    def _write(self, answered: list[Answered]) -> None:
        try:
            if self._journal:
                remembering.write(self._journal, self._store(), answered)
        except (RescindError, OSError) as error:
            self._warn(_FORGETFUL, error)

    def _site_model(self, model: Model, store: DeviceStore) -> SiteModel | None:
        try:
            if not ((site := self._site) and site.is_current(store, model)):
                site = self._site = None  # to make room
                site = self._site = site_model(store, model)
        except RescindError as error:
            self._warn("has no correction and no baseline", error)
            return None
        return site

    def _in_service(self, wanted: Wanted | None = None) -> _Service:
        """At the start, what is `wanted` must be possible."""
        try:
            service = _Service(self._model(), self._threads(store := self._store()), store)
        except StorageFault:
            service = _Service(model_without_database(self._folder), 1, None)
        if wanted and wanted.unfamiliar and not service.model.encoder.forest:
            raise WrongState("this model cannot tell unfamiliar flows; that takes a forest")
        if service.model is not self._last_model:
            self._last_model = service.model
            if detects_nothing(service.model):
                log.warning("model %s %s", service.model.version, DETECTS_NOTHING)
        return service

    def _threads(self, store: DeviceStore) -> int:
        """Looked up once a second, rather than for each single flow."""
        if self._threads_at[0] != (second := int(time.monotonic())):
            self._threads_at = second, store.limits.threads
        return self._threads_at[1]

    @cached_property
    def _journal(self) -> Journal | None:
        try:
            return Journal(self._folder)
        except (RescindError, OSError) as error:
            self._warn(_FORGETFUL, error)
            return None

    def _warn(self, loss: str, error: object) -> None:
        if loss not in self._warned:
            log.warning("detection goes on, but %s: %s", loss, error)
        self._warned.add(loss)


def _overrule(
    found: list[Detection], alerts: list[int], flows: Flows, model: Model, store: DeviceStore
) -> None:
    """A person's word counts at once, whatever the model and the correction make of it."""
    alerted = flows if len(alerts) == len(found) else flows[np.array(alerts)]
    for place, name in zip(alerts, labelled_benign(store, alerted, model.classes), strict=True):
        if name:
            found[place] = replace(found[place], label=name, alert=False, labelled=True)
