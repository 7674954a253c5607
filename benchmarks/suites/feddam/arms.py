"""What is compared: FedDAM, the controls that differ from it in the optimiser alone, ablations."""

from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from coordinator.unlearning.feddam.profiles import CALIBRATED, PAPER, Profile
from edge_sdk.common.learning.aux_head import Gradients, Term, cosine, head_logits, plain_gradients
from protocol.arrays import Floats
from protocol.wire.steps import Momenta

_SCRUB = 0.05
_FEW_EPOCHS = 10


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

DEFAULT, PUBLISHED = "feddam", "feddam as published"
CONTROLS = {
    "unified": _paper(momenta=_UNIFIED),
    "unified 5:1": _paper(momenta=Momenta(0.9, 0.9, 1.0, 0.2)),
    "aux-proj": Arm(replace(PAPER, momenta=_UNIFIED), project),
    "aux-scrub": Arm(replace(PAPER, momenta=_UNIFIED), scrub),
    "unified, calibrated": Arm(replace(CALIBRATED, momenta=_UNIFIED)),
}
ARMS = {DEFAULT: Arm(CALIBRATED), PUBLISHED: Arm(PAPER), **CONTROLS}
ABLATIONS = {
    "float32": Arm(replace(CALIBRATED, codec="float32")),
    "published, both decays 0.7": _paper(momenta=Momenta(0.7, 0.7)),
    "published, weights 1:1": _paper(momenta=Momenta(retain_weight=1.0)),
    "published, fedprox": _paper(aggregation="fedprox"),
    "published, uneven steps, fednova": _paper(most_epochs=_FEW_EPOCHS, aggregation="fednova"),
}
