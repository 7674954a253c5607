"""Run a device's newest model over batches of flows, and remember what was reported."""

import logging
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np

from edge_sdk import following
from edge_sdk.detection import Detection, detect
from edge_sdk.files import StrPath
from edge_sdk.journal import Journal
from edge_sdk.readers.flows import Batch
from edge_sdk.readers.lines import OnBadRow
from protocol.encoder import Schema
from protocol.errors import RescindError
from protocol.model import Model

log = logging.getLogger("rescind.device")


class Detector:
    def __init__(self, folder: Path, in_service: Callable[[], tuple[Model, int]]) -> None:
        """`in_service` gives the model and its threads."""
        self._folder, self._in_service = folder, in_service
        self._warned = False

    @property
    def schema(self) -> Schema:
        return self._in_service()[0].encoder.schema

    def following(
        self, file: StrPath, stop: threading.Event, on_bad_row: OnBadRow
    ) -> Iterator[Batch]:
        if (schema := self.schema).shape:
            raise RescindError("this fleet takes .npz files of arrays, which cannot be followed")
        if os.fspath(file) == following.STANDARD_INPUT:
            return following.from_standard_input(schema, stop, on_bad_row)
        return following.from_log(Path(file), schema, self._folder, self._journal, stop, on_bad_row)

    def detections(
        self, batches: Iterable[Batch], keep: Literal["all", "alerts"] | None
    ) -> Iterator[Detection]:
        for batch in batches:
            model, threads = self._in_service()
            found = detect(model, batch, threads)
            kept = [place for place, each in enumerate(found) if keep == "all" or each.alert]
            if keep and kept and self._journal:
                try:
                    self._journal.remember([found[i].id for i in kept], batch.flows[np.array(kept)])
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
