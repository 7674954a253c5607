"""Hold a model's outputs on the seed rows still, while something else changes its weights."""

import numpy as np

from coordinator.training.environment import Environment
from protocol.arrays import Floats, one_hot, softmax
from protocol.model.encoder import Encoder

TRUE_LABEL_SHARE = 0.1
_BATCHES = 2


class Anchor:
    def __init__(self, env: Environment, encoder: Encoder, weights: Floats) -> None:
        self._engine, self._random = env.engine, env.random
        self._rows = rows = env.seed_rows(encoder)
        remembered = softmax(env.engine.predict(weights, rows.inputs)[0])
        truth = one_hot(rows.labels, env.classes)
        self._targets = (1 - TRUE_LABEL_SHARE) * remembered + TRUE_LABEL_SHARE * truth

    def gradient(self, weights: Floats) -> Floats:
        draws = self._rows.draw(self._random, _BATCHES, self._engine.graphs.batch, tilt=0.5)
        offsets = np.zeros_like(self._targets[draws[0]])
        gradients = [
            self._engine.gradient(weights, self._rows.inputs[rows], self._targets[rows], offsets)
            for rows in draws
        ]
        return np.asarray(np.mean(gradients, axis=0))
