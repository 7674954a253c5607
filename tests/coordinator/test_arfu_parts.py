"""The arithmetic of `arfu`, against slower and plainer ways to the same numbers."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

from coordinator.models.neural.base import network_of
from coordinator.models.neural.network import Network
from coordinator.service import gpu_check
from coordinator.unlearning.arfu import kernels
from coordinator.unlearning.arfu.anatomy import Anatomy
from coordinator.unlearning.arfu.method import combine
from coordinator.unlearning.arfu.scheduler import jaccard, next_wave
from edge_sdk.agent import forget_gradient
from edge_sdk.common.learning.membership import matched_auc
from protocol.model.tensors import Tensor
from protocol.wire.steps import Commit

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def case():
    network, random = Network("edge", (7,), 3, CPU), np.random.default_rng(0)
    inputs = random.uniform(-1, 1, (5, 7)).astype(np.float32)
    weights, *rows = network.tensors(network.initial_weights(0), inputs, random.integers(3, size=5))
    torch.nn.utils.vector_to_parameters(weights.clone(), network.module.parameters())
    return network, Anatomy.of(network), weights, *rows


def test_attribution_is_the_norm_of_each_heads_gradients(case):
    network, anatomy, weights, inputs, labels = case

    norms, _ = kernels.sensitivities(network, weights, inputs, labels, torch.tensor(anatomy.heads))

    logits = network.module(inputs[4:])[0]
    block = network.module.features.blocks[1]
    matrices = [block.query.weight, block.key.weight, block.value.weight]
    gradients = torch.autograd.grad(logits.log_softmax(-1)[0, labels[4]], matrices)
    expected = sum(gradient.view(4, -1).norm(dim=1) for gradient in gradients)
    torch.testing.assert_close(norms[4, 1], expected)


def test_an_ablated_block_is_the_identity(case):
    network, anatomy, weights, inputs, _ = case

    ablated = kernels.ablated_logits(network, weights, torch.tensor(anatomy.outlets), inputs)

    block = network.module.features.blocks[0]
    with block.register_forward_hook(lambda _, given, made: given[0]):
        torch.testing.assert_close(ablated[0], network.module(inputs)[0])
    assert not torch.allclose(ablated[0], network.module(inputs)[0])


@pytest.mark.parametrize("bounded", [True, False])
def test_a_devices_forget_gradient_is_the_coordinators_reference(fleet, bounded):
    env, model = fleet.service.env, fleet.model
    rows = env.validation_rows(model.encoder)
    live = [1] * network_of(env).classes
    step = Commit("w", 1, b"", Tensor.encode(model.weights, "float16"), 1, bounded, live)
    (drawn,) = rows.draw(np.random.default_rng(1), 1, model.graphs.batch)

    sent = forget_gradient.forget_gradient(env.engine, rows, step, np.random.default_rng(1))

    arguments = network_of(env).tensors(
        model.weights, rows.inputs[drawn][None], rows.labels[drawn][None]
    )
    (expected,) = kernels.forget_gradients(network_of(env), bounded, *arguments).cpu().numpy()
    assert np.abs(expected).max() > 1e-3
    np.testing.assert_allclose(sent, expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("model", ["edge", "paper"])
def test_every_stage_keeps_its_tensors_on_the_chosen_device(model):
    """Like CUDA, torch's `meta` device refuses to mix with CPU tensors."""
    stages = gpu_check.arfu_stages(Network(model, (48,), 10, torch.device("meta")))
    assert [stage().is_meta for stage in stages.values()] == [True] * 4


def test_the_device_check_takes_a_model_without_heads():
    found = {stage.stage: stage.agrees for stage in gpu_check.compare("cnn", CPU, (3, 16, 16))}
    assert found == dict.fromkeys(("prediction", "gradient", "blame"), True)


def test_the_device_check_notices_a_stage_that_disagrees(monkeypatch):
    honest, calls = kernels.ablated_logits, iter([1, 1, 1.1, 1.1])
    monkeypatch.setattr(kernels, "ablated_logits", lambda *given: honest(*given) * next(calls))

    found = {stage.stage: stage.agrees for stage in gpu_check.compare("edge", CPU)}

    assert found == {
        **dict.fromkeys(("prediction", "gradient", "blame"), True),
        "attribution": True,
        "probing": False,
        "reference trials": True,
        "shadow models": True,
    }


def heads(*chosen):
    return np.isin(np.arange(12), chosen)


def test_of_a_connected_group_the_most_conflicted_request_goes_first():
    requests = [heads(0, 1, 2), heads(1, 2, 3), heads(2, 3, 4), heads(9, 10, 11)]

    assert next_wave(requests, [set()] * 4, 0.3) == [1, 3]


def test_requests_that_share_a_thin_class_do_not_run_together():
    assert next_wave([heads(0), heads(1), heads(2)], [{7}, {7}, {8}], 0.3) == [0, 2]


@given(st.lists(st.sets(st.integers(0, 11), min_size=1, max_size=4), min_size=1, max_size=6))
def test_a_wave_is_never_empty_and_holds_no_conflict(chosen):
    requests = [heads(*indices) for indices in chosen]

    wave = next_wave(requests, [set()] * len(requests), 0.3)

    assert wave
    assert all(jaccard(requests[a], requests[b]) <= 0.3 for a in wave for b in wave if a != b)


def test_dempsters_rule_on_a_worked_case():
    # Masses (0.8, 0, 0.2) and (0, 0.5, 0.5) clash on 0.4, and the rest is scaled up to one.
    assert combine([(1, 0.8), (0, 0.5)]) == pytest.approx((0.4 / 0.6, 0.1 / 0.6, 0.1 / 0.6, 0.4))


def test_the_membership_auc_is_scikit_learns_within_a_class():
    scores = np.random.default_rng(0).integers(9, size=90) + (np.arange(90) < 30)

    area, _ = matched_auc(scores, np.zeros(90, int), members=30)

    assert area == pytest.approx(roc_auc_score(np.arange(90) < 30, scores))


def test_the_class_mix_alone_gives_no_membership_away():
    labels = np.repeat([0, 1, 0, 1], [40, 10, 10, 40])

    assert matched_auc(labels.astype(float), labels, members=50)[0] == 0.5
