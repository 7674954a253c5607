"""Run a device's newest model over batches of flows, and remember what was reported."""

import copy
import itertools
import logging
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Literal, NamedTuple

from msgspec import Struct

from edge_sdk.common.learning.inference import DETECTS_NOTHING, detects_nothing
from edge_sdk.common.readers.flows import Batch
from edge_sdk.common.readers.lines import OnBadRow
from edge_sdk.common.readers.plain import PlainReader
from edge_sdk.common.readers.sources import Source, read
from edge_sdk.common.storage.files import StrPath
from edge_sdk.detection import grouping, remembering
from edge_sdk.detection.answers import Answers, Detection
from edge_sdk.detection.following import Follower
from edge_sdk.detection.remembering import Answered
from edge_sdk.store import activity
from edge_sdk.store.folder import DeviceStore, model_without_database
from edge_sdk.store.journal import Journal
from edge_sdk.store.silences import Matcher
from edge_sdk.store.site_model import SiteModel, site_model
from protocol.errors import InvalidInput, RescindError, StorageFault, WrongState
from protocol.model.manifest import Model
from protocol.settings import is_in_force

_FORGETFUL, _NO_BASELINE = "remembers no flows and no place", "calls no flow unfamiliar"

log = logging.getLogger("rescind.device")


Keep = Literal["all", "alerts"] | None  # for `label`


class Wanted(Struct, frozen=True):
    keep: Keep
    explain: bool = False
    group: float | None = None  # seconds
    unfamiliar: bool = False
    evidence: bool = False  # all flows that may count towards a finding are alerts
    only_alerts: bool = False


class Service(NamedTuple):
    model: Model
    threads: int
    store: DeviceStore | None


class Detector:
    """It goes on without the device's databases, as it must on a full disk."""

    def __init__(
        self, folder: Path, store: Callable[[], DeviceStore], model: Callable[[], Model]
    ) -> None:
        self._folder, self._store, self._model = folder, store, model
        self._warned, self._settings_at = set[str](), (-1, 1)
        self.silences, self.flows = Matcher([]), 0  # that it has answered
        self._noted_at = -1.0
        self._backlog = remembering.Backlog(self._write)
        self._plain: PlainReader | None = None
        self._site: SiteModel | None = None
        self._last_model: Model | None = None

    def score(self, given: Source, wanted: Wanted) -> list[Detection]:
        service, note = self.in_service(wanted), self._backlog.add
        schema, plain = service.model.encoder.schema, self._plain
        if plain is None or plain.schema is not schema:
            plain = self._plain = PlainReader(schema)
        if batch := plain.batch(given):
            return self._report(batch, service, wanted, note)
        if isinstance(given, str | os.PathLike):
            raise InvalidInput("`score` takes mappings; for a file, use `detect`")
        answered = (self._report(each, service, wanted, note) for each in read(given, schema))
        return list(itertools.chain.from_iterable(answered))

    def detect(self, source: Source, on_bad_row: OnBadRow, wanted: Wanted) -> Iterator[Detection]:
        batches = read(source, self.in_service(wanted).model.encoder.schema, on_bad_row)
        found = self._detections(batches, wanted)
        return found if wanted.group is None else grouping.Groups(wanted.group).fold(found)

    def follow(
        self, file: StrPath, stop: threading.Event, on_bad_row: OnBadRow, wanted: Wanted
    ) -> Iterator[Detection]:
        follower = Follower(file, self._folder, self.journal)
        polls = follower.polls(self.in_service(wanted).model.encoder.schema, stop, on_bad_row)
        groups = None if wanted.group is None else grouping.Groups(wanted.group)

        def arrival(batches: Iterable[Batch]) -> Iterator[Detection]:
            yield from self._detections(batches, wanted)
            if (save := follower.bookmark()) and groups:
                groups.once_reported(save)
            elif save:
                save()

        def arrivals() -> Iterator[Iterator[Detection]]:
            yield from map(arrival, polls)

        return groups.fold_live(arrivals()) if groups else (d for a in arrivals() for d in a)

    def answer(self, batch: Batch, wanted: Wanted, service: Service | None = None) -> Answers:
        model, threads, store = service or self.in_service()
        site = self._site_model(model, store) if store and model.encoder.forest else None
        answers = Answers(model, site, batch, store.profile.name if store else None, threads)
        if wanted.evidence and site and site.has_baseline:
            answers.flag_unfamiliar(site, min(site.limit, site.strange))
        elif wanted.unfamiliar and site and site.can_tell_unfamiliar:
            answers.flag_unfamiliar(site, site.limit)
        elif wanted.unfamiliar or (wanted.evidence and site):
            self.warn(_NO_BASELINE, "this site has too few benign rows; `rescind-edge add` more")
        if store:
            try:
                answers.overrule(store)
            except RescindError as error:
                self.warn("labels silence no alert", error)
        answers.silence(self.silences)
        self.flows += len(batch.lines)
        if self._noted_at != (minute := time.monotonic() // 60):
            self._noted_at = minute
            activity.note_flow(self._folder)
        return answers

    def count(self, answers: Answers) -> None:
        """Its alerts of a class and its silenced flows, and remember none of them."""
        if answers.silenced or len(answers.alerts) > len(answers.unseen):
            counted = copy.copy(answers)
            counted.alerts = answers.alerts - answers.unseen.keys()
            self._write([Answered(counted, {})])

    def _detections(self, batches: Iterable[Batch], wanted: Wanted) -> Iterator[Detection]:
        for batch in batches:
            yield from self._report(batch, self.in_service(), wanted, lambda a: self._write([a]))

    def _report(
        self, batch: Batch, service: Service, wanted: Wanted, note: Callable[[Answered], None]
    ) -> list[Detection]:
        if not batch.lines:
            return []
        answers = self.answer(batch, wanted, service)
        kept = list(range(len(batch.lines))) if wanted.keep == "all" else sorted(answers.alerts)
        everything = [] if wanted.only_alerts else answers.detections()
        found = [everything[place] for place in kept] if everything else answers.detections(kept)
        if wanted.explain:
            found = answers.explained(found, kept)
            for place, explained in zip(kept, found, strict=True) if everything else ():
                everything[place] = explained
        if service.store and (kept or answers.silenced) and self.journal:
            ids = {place: each.id for place, each in zip(kept, found, strict=True)}
            note(Answered(answers, ids if wanted.keep else {}))
        return everything or found

    def _write(self, answered: list[Answered]) -> None:
        try:
            if self.journal:
                remembering.write(self.journal, self._store(), answered)
        except (RescindError, OSError) as error:
            self.warn(_FORGETFUL, error)

    def _site_model(self, model: Model, store: DeviceStore) -> SiteModel | None:
        try:
            if not ((site := self._site) and site.is_current(store, model)):
                site = self._site = None  # to make room
                site = self._site = site_model(store, model)
        except RescindError as error:
            self.warn("has no correction and no baseline", error)
            return None
        return site

    def in_service(self, wanted: Wanted | None = None) -> Service:
        """At the start, what is `wanted` must be possible."""
        try:
            service = Service(self._model(), self._threads(store := self._store()), store)
        except StorageFault:
            service = Service(model_without_database(self._folder), 1, None)
        if wanted and wanted.unfamiliar and not service.model.encoder.forest:
            raise WrongState("this model cannot tell unfamiliar flows; that takes a forest")
        if service.model is not self._last_model:
            self._last_model = service.model
            if detects_nothing(service.model):
                log.warning("model %s %s", service.model.version, DETECTS_NOTHING)
        return service

    def reload(self) -> None:
        """After a change to the device's settings."""
        self._settings_at = -1, 1

    def _threads(self, store: DeviceStore) -> int:
        """They and the silences are looked up once a second, rather than for each single flow."""
        if self._settings_at[0] != (second := int(time.monotonic())):
            self._settings_at = second, store.limits.threads
            in_force = [each for each in store.silences.values() if is_in_force(each)]
            if in_force != self.silences.silences:
                self.silences = Matcher(in_force)
        return self._settings_at[1]

    @cached_property
    def journal(self) -> Journal | None:
        try:
            return Journal(self._folder)
        except (RescindError, OSError) as error:
            self.warn(_FORGETFUL, error)
            return None

    def warn(self, loss: str, error: object) -> None:
        if loss not in self._warned:
            log.warning("detection goes on, but %s: %s", loss, error)
        self._warned.add(loss)
