"""Report findings from a file or a growing log, and keep what a restart or an erasure needs.

All that outlasts a batch is filed in the journal as notes: a finding's flows for `label`, each
host's state, and the flows that wait for the sample. A wipe deletes the notes that hold what has
to go, and the watch then drops the same from its memory.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping

import msgspec
from msgspec.structs import replace

from edge_sdk.common.readers.flows import Batch
from edge_sdk.common.readers.lines import OnBadRow
from edge_sdk.detection.detector import Detector, Wanted
from edge_sdk.detection.findings import Case, Finding
from edge_sdk.detection.following import Follower
from edge_sdk.detection.hosts import Host, Hosts
from edge_sdk.detection.sampling import Sampler
from edge_sdk.store import sample
from edge_sdk.store.folder import DeviceStore
from edge_sdk.store.journal import FINDING, Note, as_flows
from protocol.errors import RescindError
from protocol.origins import NOWHERE

FIRST_DAY = (
    "for its first day this gateway reports only attacks that the fleet knows, and learns what is "
    "ordinary here. An infection from before then will look ordinary too"
)
_FIRST_PAUSE, _LONGEST_PAUSE = 10.0, 4 * 3600.0  # seconds between a finding's updates
_SAVE_SECONDS = 60.0  # which spares a memory card

log = logging.getLogger("rescind.device")


class Watch:
    def __init__(self, detector: Detector, follower: Follower | None, *, learn: bool) -> None:
        store = self._store = detector.in_service().store
        self._detector, self._follower = detector, follower
        self._journal = detector.journal if store else None
        self._hosts = Hosts(*((store.profile.secret, store.profile.name) if store else (b"", None)))
        self._sampler: Sampler | None = None
        self._prefix = f"{follower.key}/" if follower else ""
        self._updates: dict[str, tuple[float, float]] = {}  # by id: when one is due, and the pause
        self._next_save, self._wiped = 0.0, object()
        if learn and store:
            self._sampler = Sampler(is_first_day=not sample.state(store).admissions)
            if self._sampler.is_first_day:
                log.warning(FIRST_DAY)

    def read(self, batches: Iterable[Batch]) -> Iterator[Finding]:
        """Each finding once, when it is whole."""
        for batch in batches:
            self._hear(batch)
            yield from self._reports(lambda _, has_ended: has_ended)
        yield from self._reports(lambda *_: True)

    def follow(self, stop: threading.Event, on_bad_row: OnBadRow) -> Iterator[Finding]:
        """Each finding as soon as there is one, and again, ever more seldom, as it grows."""
        if self._follower is None:
            raise ValueError("there is no log to follow")
        self._resume()
        schema = self._detector.in_service().model.encoder.schema
        for batches in self._follower.polls(schema, stop, on_bad_row):
            self._obey_wipes()
            for batch in batches:
                self._hear(batch)
            yield from (found := self._reports(self._is_due))
            if found or time.monotonic() >= self._next_save:
                self._save()
        self._obey_wipes()
        yield from self._reports(lambda *_: True)
        self._save()

    def _hear(self, batch: Batch) -> None:
        if not batch.lines:
            return
        sampler = self._sampler
        is_quiet = bool(sampler and sampler.is_first_day)
        answers = self._detector.answer(batch, Wanted(None, evidence=not is_quiet))
        self._detector.count(answers)
        self._hosts.hear(answers)
        if sampler and self._store:
            suspects = self._hosts.suspects(sampler.now)
            sampler.hear(answers, self._detector.silences, suspects)
            if sampler.is_due:
                self._admit(self._store, sampler)

    def _admit(self, store: DeviceStore, sampler: Sampler) -> None:
        sampler.exclude(self._hosts.suspects(sampler.now))
        try:
            pages = list(map(as_flows, sampler.take_due()))
            sample.admit(store, pages, self._detector.in_service().model.classes)
        except RescindError as error:
            log.error("the sample misses a day: %s", error)
        self._next_save = 0.0

    def _is_due(self, case: Case, has_ended: bool) -> bool:
        due, pause = self._updates.get(case.id, (0.0, _FIRST_PAUSE))
        if has_ended:
            self._updates.pop(case.id, None)
        elif case.reported and time.monotonic() < due:
            return False
        else:
            self._updates[case.id] = time.monotonic() + pause, min(2 * pause, _LONGEST_PAUSE)
        return True

    def _reports(self, is_due: Callable[[Case, bool], bool]) -> list[Finding]:
        """`label` finds each by the time that it is reported."""
        due = [(host, case) for host, case, ended in self._hosts.news() if is_due(case, ended)]
        if not due:
            return []
        if self._sampler:
            self._sampler.exclude({(host.address, host.direction) for host, _ in due})
        notes = (Note([each.flow for each in c.kept], [], list(c.classes)) for _, c in due)
        self._save_notes({FINDING + c.id: note for (_, c), note in zip(due, notes, strict=True)})
        return [self._hosts.report(host, case) for host, case in due]

    def _save(self) -> None:
        """The state and the place in the log, both or neither."""
        self._next_save = time.monotonic() + _SAVE_SECONDS
        hosts, sampler, notes = self._hosts, self._sampler, dict[str, Note | None]()
        open_ids = {case.id for host in hosts.known.values() for case in host.cases.values()}
        self._updates = {name: due for name, due in self._updates.items() if name in open_ids}
        for key in hosts.changed:
            host = hosts.known.get(key)
            notes[f"{self._prefix}host/{'/'.join(key)}"] = host.note() if host else None
        hosts.changed = set()
        if sampler and (sampler.changed or notes):
            for hour in sampler.changed:
                flows = sampler.hours.get(hour)
                notes[f"{self._prefix}hour/{hour}"] = Note(flows) if flows else None
            notes[f"{self._prefix}clock"], sampler.changed = sampler.note(), set()
        self._save_notes(notes, self._follower.bookmark() if self._follower else None)

    def _save_notes(
        self, notes: Mapping[str, Note | None], bookmark: Callable[[], None] | None = None
    ) -> None:
        if not ((journal := self._journal) and (store := self._store) and (notes or bookmark)):
            return
        try:
            with journal.database.transaction():  # which a wipe waits for, before it searches
                is_barred, keeps_origins = store.barred_notes(), store.limits.origins
                for key, note in notes.items():
                    kept = note if keeps_origins or not note else _without_origins(key, note)
                    if kept and note and not is_barred(note):
                        journal.notes[key] = kept
                    else:
                        del journal.notes[key]
                journal.forget_old_findings()
                if bookmark:
                    bookmark()
        except RescindError as error:
            self._detector.warn("a restart will repeat findings, and `label` may miss them", error)

    def _resume(self) -> None:
        for key, note in self._journal.notes_under(self._prefix) if self._journal else ():
            match key.removeprefix(self._prefix).split("/"), self._sampler:
                case ["host", *_], _:
                    host = msgspec.msgpack.decode(note.body, type=Host)
                    self._hosts.known[host.address, host.direction] = host
                case ["clock"], Sampler() as sampler:
                    sampler.resume(note)
                case ["hour", hour], Sampler() as sampler:
                    sampler.hours[int(hour)] = note.flows

    def _obey_wipes(self) -> None:
        """After a wipe or a new model, and hourly where flows age."""
        if not ((journal := self._journal) and (store := self._store)):
            return
        hour = time.time() // 3600 if store.limits.keep_days else 0
        model = store.model()
        if self._wiped == (wiped := (journal.wiped_at(), model and model.classes, hour)):
            return
        self._wiped, is_barred, hosts = wiped, store.barred_notes(), self._hosts
        for key in [key for key, host in hosts.known.items() if is_barred(host.note())]:
            del hosts.known[key]
            hosts.changed.add(key)
        for hour, flows in self._sampler.hours.items() if self._sampler else ():
            if self._sampler and is_barred(Note(flows)):
                self._sampler.replace(hour, [f for f in flows if not is_barred(Note([f]))])
        self._next_save = 0.0


def _without_origins(key: str, note: Note) -> Note | None:
    """A finding's flows can be labelled without their addresses. All else needs them."""
    if key.startswith(FINDING):
        return replace(note, flows=[replace(flow, origin=NOWHERE) for flow in note.flows])
    return None if note.origins else note
