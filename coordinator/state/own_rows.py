"""The coordinator's own rows: `seed` shapes the base, `validation` judges models."""

import numpy as np
from msgspec import Struct

from coordinator.data.splitting import distinct
from edge_sdk.training import Examples
from protocol.encoder import Encoder, Flows


class OwnRows(Struct, frozen=True):
    numbers: bytes
    words: list[list[str]]
    labels: list[int]
    copies: list[int]

    @classmethod
    def of(cls, flows: Flows, class_names: list[str]) -> "OwnRows":
        flows, copies = distinct(flows)
        labels = [class_names.index(label) for label in flows.labels]
        return cls(
            flows.numbers.astype("<f4").tobytes(), flows.words.tolist(), labels, copies.tolist()
        )

    @property
    def flows(self) -> Flows:
        numbers = np.frombuffer(self.numbers, "<f4").reshape(len(self.labels), -1)
        return Flows(numbers, np.array(self.words, object), np.full(len(numbers), "", object))

    def without(self, classes: list[int]) -> "OwnRows":
        kept = ~np.isin(self.labels, classes)
        flows = self.flows[kept]
        labels, copies = np.array(self.labels)[kept], np.array(self.copies)[kept]
        return OwnRows(
            flows.numbers.tobytes(), flows.words.tolist(), labels.tolist(), copies.tolist()
        )

    def examples(self, encoder: Encoder) -> Examples:
        return Examples(encoder.encode(self.flows), np.array(self.labels), np.array(self.copies))
