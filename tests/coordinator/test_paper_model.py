"""A smoke test of `--model paper`, which is too large to train to any quality on a CPU."""

import dataclasses
from contextlib import closing

import numpy as np
import pytest
from msgspec.structs import replace

from benchmarks.simulator import Simulator
from coordinator.models.neural.base import network_of
from coordinator.unlearning.arfu.anatomy import Anatomy
from tests.coordinator.probes import assert_ledger_adds_up
from tests.support import DATASET, RECIPE, SPLIT


@pytest.mark.long
def test_the_paper_model_is_exported_shipped_and_trained_by_a_device(tmp_path):
    own_rows = dataclasses.replace(DATASET, flows=SPLIT.coordinator[:200])
    recipe = replace(RECIPE, warm_start_steps=2, local_steps=1, learning_rate=1e-5)
    with closing(Simulator.create(tmp_path, own_rows, 1, model="paper", recipe=recipe)) as fleet:
        fleet.join("d0", SPLIT.devices[0][:100])
        fleet.settle()
        before, env = fleet.model.weights, fleet.service.env

        assert fleet.train(1).state == "published"

        weights, rows = fleet.devices["d0"].model().weights, env.seed_rows(fleet.model.encoder)
        assert Anatomy.of(network_of(env)).heads.shape == (6, 8, 3, 16 * 128)
        assert not np.array_equal(weights, before)
        in_torch = network_of(env).logits(*network_of(env).tensors(weights, rows.inputs[:4]))
        logits, _ = env.engine.predict(weights, rows.inputs[:4])
        np.testing.assert_allclose(logits, in_torch.cpu(), atol=1e-4)
        assert_ledger_adds_up(fleet)
