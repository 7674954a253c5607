"""Judge a released model on flows that nobody trained on."""

import numpy as np

from coordinator.learning.metrics import Answers
from edge_sdk.detection import verdicts
from protocol.encoder import Flows
from protocol.model import Model


def answers_on(model: Model, flows: Flows) -> Answers:
    labels = np.array([model.classes.names.index(label) for label in flows.labels], np.int64)
    predicted = verdicts(model, flows)
    return Answers(labels, predicted, np.ones_like(labels), model.classes)
