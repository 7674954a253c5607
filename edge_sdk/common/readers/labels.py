"""Where a flow's label comes from, and which of a fleet's classes it means."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from edge_sdk.common.readers.flows import Batch
from edge_sdk.common.readers.lines import UNDECODED, BadRow, OnBadRow, refuse
from edge_sdk.common.readers.origins import RawOrigin
from edge_sdk.common.readers.sensors.alerts import Alerts
from edge_sdk.common.readers.tables.cells import MISSING, class_key, undecoded
from edge_sdk.common.readers.tables.table import fold
from edge_sdk.common.storage.files import legible
from protocol.arrays import Ints
from protocol.errors import InvalidInput, NotFound
from protocol.model.encoder import Flows, Schema
from protocol.model.manifest import Classes

# What flow meters and people write where nobody has labelled a flow.
PLACEHOLDERS = {"no label", "nolabel", "no_label", "needmanuallabel", "unlabeled", "unlabelled"}
PLACEHOLDERS |= MISSING - {""}
_DOUBTED = "\0doubted"  # in place of a label, for a flow that is neither attack nor benign

log = logging.getLogger("rescind.readers")


@dataclass(frozen=True)
class Labelling:
    """By alerts, else by the `given` class, else by the label column, else by the file's name."""

    schema: Schema
    given: str | None = None  # with alerts, for the flows that raised one
    alerts: Alerts | None = None
    benign: str = ""  # for the flows that raised none
    classes: Sequence[str] = ()  # those that are known, and so no placeholders

    def apply(self, batches: Iterable[Batch], on_bad_row: OnBadRow = refuse) -> Iterator[Batch]:
        """Less the rows that are left without a label."""
        renamed = {class_key(old): new for old, new in self.schema.renamed.items()}
        placeholders = PLACEHOLDERS.difference(renamed, map(class_key, self.classes))
        if not (self.given or self.alerts):
            batches = _telling_unlabelled(batches, placeholders)
        timeless = set[str]()
        for batch in batches:
            labels, kept, placed = [], [], batch.with_origins()
            if batch.source not in timeless and _warn_of_times(batch, placed):
                timeless.add(batch.source)
            for place, written in enumerate(self._written(batch)):
                if written is _DOUBTED:
                    continue
                if written is None:
                    problem = "it raised an alert that the alert files lack; give all of them"
                elif (key := class_key(written)) in placeholders:
                    problem = f"{written!r} is no class; label the row, or give --class for all"
                elif label := renamed.get(key, written):
                    labels.append(label)
                    kept.append(place)
                    continue
                else:
                    problem = "the label is empty; fill it, or remove the row"
                on_bad_row(BadRow.at(batch.source, batch.lines[place], problem))
            flows = replace(placed[np.array(kept, np.int64)], labels=np.array(labels, object))
            has_labels = batch.has_labels or bool(self.given or self.alerts)
            yield Batch(batch.source, flows, [batch.lines[i] for i in kept], [], has_labels)

    def _written(self, batch: Batch) -> Iterable[str | None]:
        if self.alerts:
            if len(batch.flows) and not (batch.origins and batch.origins[0].alerted):
                raise InvalidInput(
                    f"{batch.source} is not Suricata's log, so alerts cannot be joined to its flows"
                )
            return [self._by_alert(self.alerts, origin) for origin in batch.origins]
        if self.given or not batch.has_labels:
            return [self.given or class_in_name(batch.source)] * len(batch.flows)
        return list(batch.flows.labels)

    def _by_alert(self, alerts: Alerts, origin: RawOrigin) -> str | None:
        if category := alerts.category(origin.flow_id):
            return self.given or category
        if category is None and origin.alerted == "yes":
            return None
        return _DOUBTED if alerts.doubts(origin.src_ip) else self.benign


def _warn_of_times(batch: Batch, placed: Flows) -> bool:
    """A date with its day or month first could be either."""
    for origin, time in zip(batch.origins, placed.all_origins()[:, 0], strict=False):
        if origin.time and not time:
            log.warning(
                "%s: a time like %r is neither ISO 8601 nor seconds since 1970, so it is not kept, "
                "and an erasure by period will not find its flow. `add --dates` says whether the "
                "day or the month comes first", batch.source, origin.time[:40],
            )  # fmt: skip
            return True
    return False


def _telling_unlabelled(batches: Iterable[Batch], placeholders: set[str]) -> Iterator[Batch]:
    """A column of nothing but placeholders is no column of labels."""
    unlabelled: dict[str, bool] = {}
    for batch in filter(lambda each: each.lines, batches):
        is_real = [class_key(label) not in placeholders for label in batch.flows.labels]
        if not unlabelled.setdefault(batch.source, not (batch.has_labels and any(is_real))):
            yield batch
        elif batch.has_labels and any(is_real):
            raise InvalidInput(
                f"{batch.source} has its first label at line {batch.lines[is_real.index(True)]}; "
                "label the rows above it, or give --class for all"
            )
        else:
            yield replace(batch, has_labels=False)


def class_in_name(file: str) -> str:
    """`DDoS-ICMP_Flood12.pcap.csv` is of `DDoS-ICMP_Flood`."""
    stem = Path(file).name.partition(".")[0]
    return legible(stem.rstrip("0123456789").rstrip("-_ ") or stem)


def class_index(classes: Classes, name: str) -> int:
    if (index := _index(classes, name)) < 0:
        raise NotFound(_unknown(classes, name))
    return index


def _index(classes: Classes, name: str) -> int:
    """An older fleet may have two classes that differ only in a dash."""
    for key in (fold, class_key):
        wanted = key(name)
        for index, known in enumerate(classes.names):
            if key(known) == wanted:
                return index
    return -1


def classified(batch: Batch, classes: Classes, on_bad_row: OnBadRow = refuse) -> tuple[Flows, Ints]:
    """The flows whose label is a class of the fleet, and those classes."""
    indices = {label: _index(classes, label) for label in set(batch.flows.labels)}
    found = np.array([indices[label] for label in batch.flows.labels], np.int64)
    for place in np.flatnonzero(found < 0):
        problem = _unknown(classes, batch.flows.labels[place])
        if not batch.has_labels:
            raise InvalidInput(
                f"{batch.source} has no label column, or none that is filled, so give --class or "
                f"--alerts; as for its name, {problem}"
            )
        on_bad_row(BadRow.at(batch.source, batch.lines[place], problem))
    return batch.flows[found >= 0], found[found >= 0]


def _unknown(classes: Classes, name: str) -> str:
    if UNDECODED in name:
        return undecoded(name)
    live = ", ".join(classes.names[index] for index in classes.live)
    return f"the fleet has no class {name[:80]!r}; use one of {live}, or see `rescind classes add`"
