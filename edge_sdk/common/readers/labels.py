"""Where a flow's label comes from, and which of a fleet's classes it means."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from edge_sdk.common.readers.alerts import Alerts
from edge_sdk.common.readers.flows import Batch
from edge_sdk.common.readers.lines import BadRow, OnBadRow, refuse
from edge_sdk.common.readers.origins import Origin
from edge_sdk.common.readers.table import fold
from edge_sdk.common.storage.files import legible
from protocol.arrays import Ints
from protocol.errors import InvalidInput, NotFound
from protocol.model.encoder import Flows, Schema
from protocol.model.manifest import Classes


@dataclass(frozen=True)
class Labelling:
    """By alerts, else by the `given` class, else by the label column, else by the file's name."""

    schema: Schema
    given: str | None = None  # with alerts, for the flows that raised one
    alerts: Alerts | None = None
    benign: str = ""  # for the flows that raised none

    def apply(self, batches: Iterable[Batch], on_bad_row: OnBadRow = refuse) -> Iterator[Batch]:
        """Less the rows that are left without a label."""
        for batch in batches:
            labels, kept = [], []
            for place, (line, written) in enumerate(
                zip(batch.lines, self._written(batch), strict=True)
            ):
                if written is None:
                    problem = "it raised an alert that the alert files lack; give all of them"
                elif label := self.schema.renamed.get(fold(written), written):
                    labels.append(label)
                    kept.append(place)
                    continue
                else:
                    problem = "the label is empty; fill it, or remove the row"
                on_bad_row(BadRow.at(batch.source, line, problem))
            flows = replace(
                batch.placed()[np.array(kept, np.int64)], labels=np.array(labels, object)
            )
            has_labels = batch.has_labels or bool(self.given or self.alerts)
            yield Batch(batch.source, flows, [batch.lines[i] for i in kept], [], has_labels)

    def _written(self, batch: Batch) -> Iterable[str | None]:
        if self.alerts:
            if len(batch.flows) and not (batch.origins and batch.origins[0].alerted):
                raise InvalidInput(
                    f"{batch.source} is not Suricata's, so alerts cannot be joined to its flows"
                )
            return [self._by_alert(self.alerts, origin) for origin in batch.origins]
        if self.given or not batch.has_labels:
            return [self.given or class_in_name(batch.source)] * len(batch.flows)
        return list(batch.flows.labels)

    def _by_alert(self, alerts: Alerts, origin: Origin) -> str | None:
        if category := alerts.category(origin.flow_id):
            return self.given or category
        return None if origin.alerted == "yes" else self.benign


def class_in_name(file: str) -> str:
    """`DDoS-ICMP_Flood12.pcap.csv` is of `DDoS-ICMP_Flood`."""
    stem = Path(file).name.partition(".")[0]
    return legible(stem.rstrip("0123456789").rstrip("-_ ") or stem)


def class_index(classes: Classes, name: str) -> int:
    for index, known in enumerate(classes.names):
        if fold(known) == fold(name):
            return index
    raise NotFound(_unknown(classes, name))


def classified(batch: Batch, classes: Classes, on_bad_row: OnBadRow = refuse) -> tuple[Flows, Ints]:
    """The flows whose label is a class of the fleet, and those classes."""
    indices = {fold(name): index for index, name in enumerate(classes.names)}
    found = np.array([indices.get(fold(label), -1) for label in batch.flows.labels], np.int64)
    for place in np.flatnonzero(found < 0):
        problem = _unknown(classes, batch.flows.labels[place])
        if not batch.has_labels:
            raise InvalidInput(
                f"{batch.source} has no label column, so give --class or --alerts; "
                f"as for its name, {problem}"
            )
        on_bad_row(BadRow.at(batch.source, batch.lines[place], problem))
    return batch.flows[found >= 0], found[found >= 0]


def _unknown(classes: Classes, name: str) -> str:
    live = ", ".join(classes.names[index] for index in classes.live)
    return f"the fleet has no class {name[:80]!r}; use one of {live}, or see `rescind classes add`"
