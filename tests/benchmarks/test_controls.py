"""The controls must be the methods that they are named after, or the margins mean nothing."""

import numpy as np
import pytest
import torch

from benchmarks.suites.paper.momenta import project, scrub
from edge_sdk.common.learning.aux_head import BATCH, Term

RANDOM = np.random.default_rng(1)
FEATURES, LOGITS = RANDOM.normal(size=(2, BATCH, 4)), RANDOM.normal(size=(2, BATCH, 3))
TARGETS, STRENGTHS, BLEND = RANDOM.dirichlet([1] * 3, (2, BATCH)), (1.0, 3.0), 0.3
TERMS = [
    Term(features, torch.tensor(logits).softmax(1).numpy(), targets, strength, BLEND)
    for features, logits, targets, strength in zip(
        FEATURES, LOGITS, TARGETS, STRENGTHS, strict=True
    )
]


def test_projection_removes_only_the_overlap():
    retain, forget = project(*TERMS)

    assert retain @ forget == pytest.approx(0, abs=1e-9)
    assert np.linalg.matrix_rank([retain, forget - TERMS[1].gradient], tol=1e-9) == 1


def test_scrubbing_adds_autograds_gradient_of_the_squared_cosine():
    head = torch.zeros(15, dtype=torch.float64, requires_grad=True)

    def gradient(side):
        extra = torch.tensor(FEATURES[side]) @ head[:12].view(3, 4).T + head[12:]
        logits, targets = torch.tensor(LOGITS[side]) + BLEND * extra, torch.tensor(TARGETS[side])
        loss = STRENGTHS[side] * torch.nn.functional.cross_entropy(logits, targets)
        return torch.autograd.grad(loss, head, create_graph=True)[0]

    (0.05 * torch.cosine_similarity(gradient(0), gradient(1), dim=0) ** 2).backward()

    added = sum(scrub(*TERMS)) - sum(term.gradient for term in TERMS)
    np.testing.assert_allclose(added, head.grad, rtol=1e-4)
