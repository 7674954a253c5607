"""One wave of withdrawals: rounds of committed, checked forget gradients on shared weights."""

import numpy as np

from coordinator.learning.anchor import Anchor
from coordinator.learning.context import Context
from coordinator.learning.exchange import ask_all, asking_all, rejections_as_faults
from coordinator.methods.arfu import probing
from coordinator.methods.arfu.anatomy import Anatomy
from coordinator.methods.arfu.leaver import Leaver
from coordinator.methods.arfu.profiles import Profile
from coordinator.methods.arfu.reference import Reference, draw_reference
from edge_sdk.training import Adam
from protocol.arrays import Floats
from protocol.commitment import Commitment, Opening, Turn
from protocol.statement import WatchedRound
from protocol.steps import Commit, Reveal
from protocol.tensors import Tensor


class Wave:
    def __init__(
        self,
        context: Context,
        profile: Profile,
        anatomy: Anatomy,
        leavers: list[Leaver],
        start: Floats,
        entry: Floats,
        fisher: Floats,
    ) -> None:
        """`entry` leaves the weights in equal slices, one before each step."""
        self.weights = start.copy()
        self._context, self._profile, self._anatomy = context, profile, anatomy
        self._leavers, self._centre, self._fisher = leavers, start.copy(), fisher
        model = context.store.model
        self._validation = context.validation_rows(model.encoder)
        self._anchor = Anchor(context, model.encoder, model.weights)
        self._critical = probing.critical_blocks(context, anatomy, start, self._validation, profile)
        live = model.classes.masking(context.store.excluded_classes()).live
        self._live = [int(index in live) for index in range(context.classes)]
        self._adam = Adam(len(start))
        self._slice = entry / np.float32(profile.rounds * profile.steps_per_round)

    def run_round(self, number: int) -> None:
        sent = Tensor.encode(self.weights, "float16")
        gradients, references = self._exchange(number, sent)
        accepted = [
            self._accepted(leaver, *gradients[leaver.name], references[leaver.name])
            for leaver in self._leavers
        ]
        self._apply(np.sum(accepted, axis=0))

    def _exchange(
        self, number: int, sent: Tensor
    ) -> tuple[dict[str, tuple[Commitment, Floats]], dict[str, Reference]]:
        context, profile, fleet = self._context, self._profile, self._context.store.config.fleet.id
        turns = {
            leaver.name: Turn(
                fleet,
                leaver.request.withdrawal,
                number,
                leaver.rounds[-1].commitment.digest if leaver.rounds else b"",
            )
            for leaver in self._leavers
        }
        commits = {
            leaver.name: Commit(
                turn.withdrawal,
                number,
                turn.previous,
                sent,
                profile.device_batches,
                profile.calibrated,
                self._live,
            )
            for leaver, turn in zip(self._leavers, turns.values(), strict=True)
        }
        with asking_all(context, commits, Commitment) as commitments:
            decoded = sent.decode(len(self.weights))
            references = {leaver.name: self._reference(leaver, decoded) for leaver in self._leavers}
        with rejections_as_faults(number):
            for leaver in self._leavers:
                turns[leaver.name].check(commitments[leaver.name], leaver.signing_key)
            reveals = {name: Reveal(turn.withdrawal, number) for name, turn in turns.items()}
            gradients = {}
            for name, opening in ask_all(context, reveals, Opening).items():
                turns[name].check_opening(commitments[name], sent, opening)
                gradients[name] = commitments[name], opening.gradient.decode(len(decoded))
        return gradients, references

    def _reference(self, leaver: Leaver, weights: Floats) -> Reference:
        return draw_reference(
            self._context, weights, self._validation, leaver.census, self._profile
        )

    def _accepted(
        self, leaver: Leaver, commitment: Commitment, gradient: Floats, reference: Reference
    ) -> Floats:
        """The gradient as it may act: nothing, if the calibrated check flags the round."""
        profile, anatomy = self._profile, self._anatomy
        if not leaver.policies:
            leaver.policies = probing.block_policies(
                anatomy, self._critical, gradient, reference, profile
            )
        suspect = anatomy.blocks[np.equal(leaver.policies, "suspect")]
        watched = np.union1d(anatomy.heads[leaver.conflict.heads], suspect)
        deviation, tolerance = reference.judge(gradient, watched, profile)
        leaver.rounds.append(WatchedRound(commitment, round(deviation, 5), round(tolerance, 5)))
        dropped = profile.calibrated and profile.verification and deviation > tolerance
        return np.zeros_like(gradient) if dropped else gradient

    def _apply(self, forget: Floats) -> None:
        profile, (rates, stiffness) = self._profile, self._rates()
        for _ in range(profile.steps_per_round):
            self.weights -= self._slice
            self._centre -= self._slice  # or the pull to where it started would undo the slice
            direction = forget
            if profile.calibrated:
                direction = self._adam.direction(
                    profile.forget_weight * forget + self._anchor.gradient(self.weights)
                )
            moved = self.weights - rates * direction - self._centre
            self.weights[:] = self._centre + moved / (1 + rates * stiffness)  # proximal EWC

    def _rates(self) -> tuple[Floats, Floats]:
        """For each weight, its learning rate and the pull back to where it started."""
        profile, anatomy = self._profile, self._anatomy
        policies = np.array([leaver.policies for leaver in self._leavers])
        suspect = (policies == "suspect").any(axis=0)
        protected = anatomy.blocks[(policies == "protected").any(axis=0) & ~suspect]
        rates = np.full_like(self.weights, profile.learning_rate)
        slowest = np.min([leaver.conflict.rates for leaver in self._leavers], axis=0)
        rates[anatomy.heads] *= slowest[:, :, None, None]
        rates[anatomy.blocks[suspect]] *= profile.suspect_boost
        stiffness = np.zeros_like(rates)
        stiffness[protected] = profile.ewc * self._fisher[protected]
        return rates, stiffness
