"""The exported graphs compute what torch computes."""

import re

import numpy as np
import pytest
import torch

from coordinator.models.neural.network import Network, TorchEngine, compute_device
from edge_sdk.common.learning.runtime import runtime_for
from protocol.crypto.keys import from_pem
from protocol.errors import RescindError, Unavailable
from protocol.model.manifest import Model
from tests.support import SPLIT


@pytest.fixture(scope="module")
def model(templates):
    folder = templates / "trained" / "fleet"
    key = from_pem((folder / "coordinator.pub").read_bytes())
    return Model.from_bytes((folder / "model.rescind").read_bytes(), key)


def network_of(model, compute="cpu"):
    return Network("edge", model.encoder.shape, len(model.classes.names), compute_device(compute))


def batch_for(model, seed):
    """Soft targets with signed row weights, and logit offsets."""
    random, shape = np.random.default_rng(seed), (model.graphs.batch, len(model.classes.names))
    inputs = model.encoder.encode(SPLIT.test[random.permutation(len(SPLIT.test))[: shape[0]]])
    targets = random.dirichlet(np.ones(shape[1]), shape[0]) * random.uniform(-1, 1, (shape[0], 1))
    return inputs, targets.astype(np.float32), random.normal(size=shape).astype(np.float32)


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_device_gradients_equal_torch_autograds(model, seed):
    inputs, targets, offsets = batch_for(model, seed)
    module = network_of(model).module
    torch.nn.utils.vector_to_parameters(torch.tensor(model.weights), module.parameters())
    logits = module(torch.tensor(inputs))[0] + torch.tensor(offsets)
    torch.nn.functional.cross_entropy(logits, torch.tensor(targets)).backward()
    expected = torch.cat([parameter.grad.ravel() for parameter in module.parameters()]).numpy()

    gradient = runtime_for(model.graphs).gradient(model.weights, inputs, targets, offsets)

    assert np.abs(expected).max() > 0.01
    np.testing.assert_allclose(gradient, expected, rtol=0, atol=1e-4)


def test_the_torch_engine_equals_the_runtime(model):
    engine, runtime = (
        TorchEngine(network_of(model, "auto"), model.graphs),
        runtime_for(model.graphs),
    )
    rows, batch = model.encoder.encode(SPLIT.test[:300]), batch_for(model, 1)

    for ours, theirs in zip(
        (*engine.predict(model.weights, rows), engine.gradient(model.weights, *batch)),
        (*runtime.predict(model.weights, rows), runtime.gradient(model.weights, *batch)),
        strict=True,
    ):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-4)


def test_graphs_hold_no_file_paths(model):
    for graph in model.graphs.onnx():
        assert not re.search(rb"\.py\b|site-packages|coordinator/", graph)


def test_cuda_is_refused_where_there_is_none(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)

    assert compute_device("auto").type == "cpu"
    with pytest.raises(RescindError, match="no CUDA device"):
        compute_device("cuda")


def test_an_unknown_network_is_refused():
    with pytest.raises(RescindError, match="choose from edge"):
        Network("huge", (4,), 2, compute_device("cpu"))


@pytest.mark.parametrize("works", [False, True])
def test_a_card_is_tried_before_it_is_trusted(monkeypatch, request, works):
    def first_kernel(*_, **__):
        if not works:
            raise RuntimeError("CUDA error: no kernel image is available\nmore advice")
        return torch.zeros(1)

    request.addfinalizer(compute_device.cache_clear)
    compute_device.cache_clear()
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", first_kernel)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)

    assert compute_device("auto").type == ("cuda" if works else "cpu")
    assert torch.backends.cudnn.allow_tf32 != works
    if not works:
        with pytest.raises(Unavailable, match="no kernel image is available; install"):
            compute_device("cuda")


class Recurrent(torch.nn.Module):
    had_cudnn = None

    def __init__(self, shape, classes):
        super().__init__()
        self.cell, self.head = torch.nn.GRU(1, 4, batch_first=True), torch.nn.Linear(4, classes)

    def forward(self, rows):
        Recurrent.had_cudnn = torch.backends.cudnn.enabled
        return self.head(self.cell(rows[:, :, None])[0][:, -1])


def test_a_recurrent_model_is_kept_from_cudnn():
    network = Network(f"{__name__}:Recurrent", (3,), 2, compute_device("cpu"))
    network.logits(network.tensor(network.initial_weights(0)), torch.zeros(2, 3))
    assert (Recurrent.had_cudnn, torch.backends.cudnn.enabled) == (False, True)


def test_a_device_with_many_rows_keeps_them_compact_and_still_trains(fleet, monkeypatch):
    monkeypatch.setattr("edge_sdk.store.rows._MANY_VALUES", 0)
    rows, encoder = fleet.devices["d0"].rows, fleet.model.encoder
    whole, compact = rows.examples(encoder), rows.examples(encoder, compact=True)

    assert 2 * compact.without([1]).inputs.nbytes == whole.without([1]).inputs.nbytes
    assert compact[compact.labels >= 0].inputs == pytest.approx(whole.inputs, abs=1e-3)
    assert fleet.train(1, hold=True).state == "held"
    assert fleet.forget_class("Flood").removal.method == "feddam"
