"""A user's own torch module: exported faithfully, or refused with the cause."""

import dataclasses
from contextlib import closing

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

from benchmarks.simulator import Simulator
from coordinator import Coordinator
from coordinator.data.dataset import write_flows
from coordinator.models.neural.cnn import cnn
from coordinator.models.neural.export import export
from coordinator.models.neural.network import Network
from coordinator.store.ledger import to_float
from edge_sdk.common.learning.runtime import runtime_for
from edge_sdk.common.learning.training import Optimiser
from protocol.arrays import one_hot
from protocol.errors import RescindError
from tests import models
from tests.coordinator.probes import assert_ledger_adds_up, entry_of
from tests.support import DATASET, OWN_ROWS, RECIPE, SPLIT

CLASSES = len(DATASET.classes.names)


def exported(factory, shape):
    """The device's runtime, its weights, and the untouched module that has the same ones."""
    name = f"{factory.__module__}:{factory.__name__}"
    network = Network(name, shape, CLASSES, torch.device("cpu"))
    torch.manual_seed(1)
    stock = factory(shape, CLASSES)
    return runtime_for(export(network)), network.initial_weights(1), stock


def batch(shape):
    random = np.random.default_rng(1)
    inputs = random.uniform(-1, 1, (64, np.prod(shape))).astype(np.float32)
    targets = one_hot(random.integers(CLASSES, size=64), CLASSES)
    return inputs, targets, np.zeros_like(targets)


def autograd(stock, head, shape, inputs, targets):
    stock.zero_grad()
    logits = stock.train()(torch.tensor(inputs).view(-1, *shape))
    nn.functional.cross_entropy(logits, torch.tensor(targets)).backward()
    body = [p for p in stock.parameters() if p is not head.weight and p is not head.bias]
    gradients = [0 * p if p.grad is None else p.grad for p in (*body, *head.parameters())]
    return nn.utils.parameters_to_vector(gradients).detach().numpy()


@pytest.mark.parametrize(
    ("factory", "shape"), [(cnn, (16, 16, 3)), (models.Assorted, (2, 17, 18))], ids=["cnn", "other"]
)
def test_gradients_equal_those_of_the_untouched_module(factory, shape):
    runtime, weights, stock = exported(factory, shape)
    inputs, targets, offsets = batch(shape)
    expected = autograd(stock, stock[-1] if factory is cnn else stock.out, shape, inputs, targets)

    gradient = runtime.gradient(weights, inputs, targets, offsets)

    assert np.abs(expected).max() > 0.01
    np.testing.assert_allclose(gradient[runtime.graphs.statistics :], expected, rtol=0, atol=1e-4)


def test_dropout_is_drawn_afresh_in_training_as_torch_draws_it():
    shape = (3, 4)
    (runtime, weights, stock), rows = exported(models.attention, shape), batch(shape)

    ours = np.array([runtime.gradient(weights, *rows) for _ in range(600)])
    theirs = np.array([autograd(stock, stock[-1], shape, *rows[:2]) for _ in range(600)])

    assert ours.std(axis=0).mean() == pytest.approx(theirs.std(axis=0).mean(), rel=0.05)
    gap = np.linalg.norm(ours.mean(axis=0) - theirs.mean(axis=0))
    assert gap < 0.1 * np.linalg.norm(theirs.mean(axis=0))


@pytest.mark.long
def test_a_resnet18_exports_and_steps():
    shape = (3, 16, 16)
    runtime, weights, stock = exported(models.resnet18, shape)
    (inputs, targets, offsets), graphs = batch(shape), runtime.graphs
    expected = autograd(stock, stock[-1], shape, inputs, targets)

    gradient = runtime.gradient(weights, inputs, targets, offsets)
    stepped = weights - Optimiser(graphs).descent(gradient, 1e-4)

    assert graphs.parameters - graphs.statistics == 11_176_512 + 513 * CLASSES
    # Among millions of ReLUs, rounding flips a few.
    error = np.linalg.norm(gradient[graphs.statistics :] - expected) / np.linalg.norm(expected)
    assert error < 0.02
    head_pull = runtime.gradient(stepped, inputs, targets, offsets)[-513 * CLASSES :]
    assert np.linalg.norm(head_pull) < np.linalg.norm(gradient[-513 * CLASSES :])


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    onnxruntime.set_seed(1)  # of its dropout, which the simulator's seed does not reach
    folder = tmp_path_factory.mktemp("perceptron")
    own = dataclasses.replace(DATASET, flows=OWN_ROWS)
    fleet = Simulator.create(folder, own, 1, model="tests.models:perceptron", recipe=RECIPE)
    with closing(fleet):
        for number, rows in enumerate(SPLIT.devices):
            fleet.join(f"d{number}", rows)
        assert fleet.train(12).state == "published"
        return folder, fleet.model.encoder.shape


@pytest.fixture
def fleet(trained, tmp_path):
    with closing(Simulator.copy_of(trained[0], tmp_path / "copy", seed=1)) as copy:
        yield copy


@pytest.mark.xdist_group("perceptron")
class TestAPerceptron:
    def test_statistics_settle_where_torchs_do(self, trained):
        runtime, weights, stock = exported(models.perceptron, trained[1])
        inputs, targets, offsets = batch(trained[1])
        optimiser = Optimiser(runtime.graphs)
        for _ in range(150):
            weights -= optimiser.descent(runtime.gradient(weights, inputs, targets, offsets), 0)
            stock(torch.tensor(inputs))
        stock[1].running_var *= 63 / 64  # torch keeps the unbiased variance

        expected = stock.eval()(torch.tensor(inputs)).detach()
        np.testing.assert_allclose(runtime.predict(weights, inputs)[0], expected, atol=1e-4)

    def test_a_devices_statistics_are_in_its_entry_and_leave_with_it(self, fleet):
        statistics = to_float(entry_of(fleet, "d0"))[: fleet.model.graphs.statistics]
        assert len(statistics) == 2 * 96
        assert np.abs(statistics).max() > 0.01

        removal = fleet.withdraw("d0").removal

        assert "no attention heads" in removal.escalations[0].refusal
        assert (removal.method, entry_of(fleet, "d0")) == ("subtract", None)
        assert_ledger_adds_up(fleet)

    @pytest.mark.parametrize("method", ["feddam", "retrain"])
    def test_a_class_is_forgotten(self, fleet, method):
        assert fleet.forget_class("Scan", method=method).removal.method == method

    def test_without_its_code_only_a_fresh_base_is_out_of_reach(self, fleet, monkeypatch):
        monkeypatch.delattr(models, "perceptron")

        assert fleet.forget(["d0"], method="retrain").state == "deployed"
        assert "perceptron cannot be used" in fleet.forget_class("Scan", method="retrain").activity


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (models.with_softmax, "no linear head"),
        (models.without_bias, "no bias"),
        (models.too_wide, f"for {CLASSES} classes"),
        (models.with_hidden_statistics, "buffer 1.running_mean"),
        (models.with_batch_statistics, "depends on chance, or on the other rows"),
        (models.Exotic, r"lacks its operator \w+\.digamma"),
        (lambda shape, classes: None, "imported by its name"),
        ("tests.nowhere:model", "No module named"),
        ("builtins:slice", "not a torch module"),
        ("cnn", "images with three axes"),
    ],
)
def test_an_unusable_model_is_refused_and_leaves_no_folder(tmp_path, model, cause):
    data = write_flows(tmp_path / "flows.csv", DATASET.schema, SPLIT.coordinator[::5])

    with pytest.raises(RescindError, match=cause):
        Coordinator.create(tmp_path / "fleet", data, model=model)

    assert list(tmp_path.iterdir()) == [data]
