"""Count the flows of a source as they are admitted to a store, or left out."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np
from msgspec import Struct

from edge_sdk.common.readers.flows import Batch
from edge_sdk.common.readers.labels import Labelling, class_index, classified
from edge_sdk.common.readers.lines import BadRow, OnBadRow
from edge_sdk.common.readers.sensors.alerts import read_alerts
from edge_sdk.common.readers.sources import Source, dated, read
from edge_sdk.common.storage.files import StrPath
from protocol.arrays import Ints
from protocol.errors import InvalidInput, WrongState
from protocol.model.encoder import Flows
from protocol.model.manifest import Model
from protocol.origins import EARLIEST, Calendar, Clock, lacks_zone


class Added(Struct, frozen=True):
    rows: int  # newly stored
    known: int  # held already
    forgotten: int  # left out, because their class was forgotten
    skipped: int = 0  # bad rows
    withdrawn: int = 0  # left out, because they were withdrawn
    erased: int = 0  # left out, because their address or period was erased, or they are too old
    called_attacks: int = 0  # by the fleet's model, of flows that were all given a benign class
    # Of all flows that were read, those that an erasure cannot search:
    no_address: int = 0
    no_time: int = 0  # or none that can be right
    time_zone: str = ""  # in which times without one were read
    classes: dict[str, int] = {}  # how the flows that were read divide
    relabelled: int = 0  # they were held under another class
    unlabelled: int = 0  # left out: they raised no alert, but their source did
    warning: str = ""


class Relabelling(WrongState):
    def __init__(self, flows: int) -> None:
        super().__init__(
            f"{flows:,} of these flows are held under another class, so nothing was added; "
            "--relabel gives them the new one"
        )
        self.flows = flows


class Admitted:
    """The flows of a source, less those of `unwanted` classes, counted as they pass."""

    def __init__(
        self, unwanted: list[int], on_bad_row: OnBadRow, calendar: Calendar, clock: Clock
    ) -> None:
        self._unwanted, self._on_bad_row = unwanted, on_bad_row
        self._calendar, self._clock, self._time_zone = calendar, clock, ""
        self._good = self._forgotten = self._skipped = self._no_address = self._no_time = 0
        self._classes, self._unlabelled = Counter[str](), 0

    def read(
        self, source: Source, model: Model, label: str | None, alert_files: Sequence[StrPath]
    ) -> Iterator[tuple[Flows, Ints]]:
        """Flows with the index of their class."""
        schema, classes = model.encoder.schema, model.classes
        given = None if label is None else classes.names[class_index(classes, label)]
        benign = next((classes.names[i] for i in classes.benign if i in classes.live), "")
        with read_alerts(alert_files, self._skip) as alerts:
            labelling = Labelling(schema, given, alerts, benign, classes.names)
            batches = dated(read(source, schema, self._skip, labelled=not given), self._calendar)
            for batch in labelling.apply(map(self._note_zone, batches), self._skip):
                flows, labels = classified(batch, classes, self._skip)
                live = ~np.isin(labels, self._unwanted)
                self._good += int(live.sum())
                self._classes.update(map(classes.names.__getitem__, labels[live].tolist()))
                self._forgotten += int((~live).sum())
                if not schema.shape:
                    self._count_unsearchable(flows.all_origins()[live])
                yield flows[live], labels[live]
            self._unlabelled = alerts.doubted if alerts else 0
        if self._skipped and not self._good + self._forgotten:
            raise InvalidInput("no row could be read, so nothing was added")

    def report(
        self,
        new: int,
        *,
        forgotten: int = 0,
        withdrawn: int = 0,
        erased: int = 0,
        relabelled: int = 0,
    ) -> Added:
        """The others were left out after they had passed."""
        known = max(0, self._good - new - forgotten - withdrawn - erased - relabelled)
        return Added(
            *(new, known, self._forgotten + forgotten, self._skipped, withdrawn, erased),
            no_address=self._no_address,
            no_time=self._no_time,
            time_zone=self._time_zone,
            classes=dict(self._classes.most_common()),
            relabelled=relabelled,
            unlabelled=self._unlabelled,
        )

    def _note_zone(self, batch: Batch) -> Batch:
        if lacks_zone(next((each.time for each in batch.origins if each.time), ""), self._calendar):
            self._time_zone = self._calendar.zone_name
        return batch

    def _count_unsearchable(self, origins: np.ndarray) -> None:
        times = origins[:, 0].astype(np.int64)
        self._no_time += int(((times < EARLIEST) | (times > self._clock.horizon)).sum())
        self._no_address += int((~origins[:, 1:].astype(bool).all(axis=1)).sum())

    def _skip(self, problem: BadRow) -> None:
        self._on_bad_row(problem)
        self._skipped += 1
