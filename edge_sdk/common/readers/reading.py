"""What is wanted of a source, and what its reader has to say besides the flows."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from edge_sdk.common.readers.lines import OnBadRow, refuse

_MOST_KINDS = 8

log = logging.getLogger("rescind.readers")


class Remarks:
    """Each is logged once, however many pieces a source is read in."""

    def __init__(self) -> None:
        self._noted: dict[str, str] = {}
        self._passed = Counter[str]()

    def note(self, topic: str, remark: str) -> None:
        """Of those on one topic, the first counts. An empty one says that all is well."""
        self._noted.setdefault(topic, remark)

    def pass_over(self, kind: str) -> None:
        """Count a record that is sound, and no flow."""
        self._passed[kind if kind in self._passed or len(self._passed) < _MOST_KINDS else "…"] += 1

    def say(self, source: str) -> None:
        for topic, remark in self._noted.items():
            if remark:
                log.warning("%s: %s", source, remark)
                self._noted[topic] = ""

    def conclude(self, source: str) -> None:
        self.say(source)
        if self._passed:
            kinds = ", ".join(f"{n:,} {kind[:40]!r}" for kind, n in self._passed.most_common())
            log.warning("%s: skipped records that are no flows: %s", source, kinds)


@dataclass(frozen=True)
class Reading:
    columns: Sequence[str] = ()  # of a file that has no header
    label: str = "label"
    sensors: bool = True  # whether a table with Zeek's fields counts as its log
    aligned: bool = True  # see `connections.is_aligned`
    on_bad_row: OnBadRow = refuse
    remarks: Remarks = field(default_factory=Remarks)
