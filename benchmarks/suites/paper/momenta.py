"""FedDAM, and the controls that differ from it in the optimiser alone."""

from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from coordinator.unlearning.feddam.profiles import CALIBRATED, PAPER, Profile
from edge_sdk.common.learning.aux_head import Gradients, Term, cosine, head_logits, plain_gradients
from protocol.arrays import Floats
from protocol.wire.steps import Momenta

_SCRUB = 0.05


@dataclass(frozen=True)
class Arm:
    profile: Profile
    gradients: Gradients = plain_gradients


def project(retain: Term, forget: Term) -> tuple[Floats, Floats]:
    kept, length = retain.gradient, retain.gradient @ retain.gradient
    return kept, forget.gradient - (forget.gradient @ kept / length * kept if length else 0)


def scrub(retain: Term, forget: Term) -> tuple[Floats, Floats]:
    """Adds the gradient of 0.05 cos² between the two, which passes through each one's Hessian."""
    overlap = cosine(retain.gradient, forget.gradient)
    if not overlap:
        return retain.gradient, forget.gradient

    def penalised(own: Term, other: Term) -> Floats:
        length, other_length = np.linalg.norm(own.gradient), np.linalg.norm(other.gradient)
        turn = (other.gradient / other_length - overlap * own.gradient / length) / length
        moved = own.chances * head_logits(turn, own.features) * own.blend
        curved = own.pull_back(moved - own.chances * moved.sum(axis=1, keepdims=True))
        return own.gradient + 2 * _SCRUB * overlap * curved

    return penalised(retain, forget), penalised(forget, retain)


def _paper(**changes: object) -> Arm:
    return Arm(replace(PAPER, **changes))


# Moving averages are linear, so two buffers with one decay are one buffer on the sum.
_UNIFIED = Momenta(0.9, 0.9, 1.0, 1.0)

DEFAULT, PUBLISHED, FEDAU = "feddam", "FedDAM as published", "FedAU"
ARMS = {
    FEDAU: _paper(momenta=_UNIFIED),
    "Aux Proj": Arm(replace(PAPER, momenta=_UNIFIED), project),
    "Aux Scrub": Arm(replace(PAPER, momenta=_UNIFIED), scrub),
    PUBLISHED: Arm(PAPER),
    "feddam with one momentum": Arm(replace(CALIBRATED, momenta=_UNIFIED)),
    DEFAULT: Arm(CALIBRATED),
}
