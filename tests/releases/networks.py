"""A stored fleet names its built-in network, so what that name computes may never change."""

import numpy as np
import torch

from coordinator.models.neural.network import Network, to_numpy

SHAPES = {"edge": (9,), "paper": (9,), "cnn": (3, 32, 32)}


def answers(name):
    network = Network(name, SHAPES[name], 3, torch.device("cpu"))
    weights = 0.1 * np.sin(np.arange(network.size) ** 1.5)
    rows = np.cos(np.arange(2 * np.prod(SHAPES[name]))).reshape(2, -1)
    return to_numpy(network.logits(*network.tensors(weights.astype("f4"), rows.astype("f4"))))
