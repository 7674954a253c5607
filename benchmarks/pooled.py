"""LightGBM on all sites' rows in one place, which stands for the best that the data allows."""

import numpy as np
from lightgbm import LGBMClassifier

from benchmarks.workspace import Figures
from coordinator.data.dataset import Dataset
from coordinator.data.encoder import fit_encoder
from coordinator.demo.datasets import Split
from coordinator.store.own_rows import OwnRows
from coordinator.training.metrics import Predictions
from edge_sdk.common.learning.training import Examples
from protocol.model.encoder import Flows

_TILTS = (0.0, 0.35, 0.5)


def classifier(seed: int) -> LGBMClassifier:
    return LGBMClassifier(
        n_estimators=150,
        reg_lambda=1,
        colsample_bytree=0.5,
        random_state=seed,
        n_jobs=1,
        verbose=-1,
    )


def fitted(rows: Examples, tilt: float, seed: int) -> LGBMClassifier:
    """A row weighs its class's count to the power of minus `tilt`."""
    weights = rows.copies * np.bincount(rows.labels, rows.copies)[rows.labels] ** -tilt
    weights = weights * rows.copies.sum() / weights.sum()
    return classifier(seed).fit(rows.inputs, rows.labels, weights)


def lightgbm(dataset: Dataset, split: Split, seed: int) -> Figures:
    """On all rows but the test rows, with the class weights that do best on the coordinator's."""
    devices, own, classes = split.devices, split.coordinator, dataset.classes
    encoder = fit_encoder(dataset.schema, Flows.concatenate([*devices, own]))

    def answers(taught: list[Flows], asked: Flows, tilt: float) -> Predictions:
        rows, test = (
            OwnRows.of(flows, classes.names).examples(encoder)
            for flows in (Flows.concatenate(taught), asked)
        )
        booster = fitted(rows, tilt, seed)
        return Predictions(
            test.labels, np.asarray(booster.predict(test.inputs)), test.copies, classes
        )

    tilt = max(_TILTS, key=lambda tilt: answers(devices, own, tilt).macro_f1())
    found = answers([*devices, own], split.test, tilt)
    return {"macro_f1": found.macro_f1(), "false_alarms": found.false_alarms()}
