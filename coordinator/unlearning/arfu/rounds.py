"""One wave of withdrawals: rounds of committed, checked forget gradients on shared weights."""

from dataclasses import dataclass, field

import numpy as np

from coordinator.store.records import Request
from coordinator.training.environment import DeviceFault, Environment, Participant
from coordinator.unlearning.arfu import dplcp
from coordinator.unlearning.arfu.ahag import Conflict
from coordinator.unlearning.arfu.anatomy import Anatomy
from coordinator.unlearning.arfu.dplcp import Policy
from coordinator.unlearning.arfu.method import TRAJECTORY
from coordinator.unlearning.arfu.mriva import Reference, draw_reference
from coordinator.unlearning.arfu.profiles import Profile
from coordinator.unlearning.repair import Anchor
from edge_sdk.common.learning.training import Adam
from protocol.arrays import Floats
from protocol.errors import Rejected
from protocol.model.tensors import Tensor
from protocol.receipts.commitment import Commitment, Opening, Turn
from protocol.receipts.statement import Check, Steering, WatchedRound
from protocol.wire.steps import Census, Commit, Reveal


@dataclass
class Leaver:
    """One withdrawal on its way through the rounds."""

    request: Request
    device: Participant
    census: Census
    conflict: Conflict
    wave: int = 0
    policies: list[Policy] = field(default_factory=list)
    rounds: list[WatchedRound] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.device.name

    @property
    def signing_key(self) -> bytes:
        """The one that signed the withdrawal, which is the one that the receipt names."""
        consent = self.request.asked.consent
        return consent.key if consent else b""

    @property
    def flagged(self) -> int:
        return sum(watched.deviation > watched.tolerance for watched in self.rounds)

    def over_budget(self, profile: Profile) -> bool:
        return profile.verification and self.flagged > profile.bad_round_budget * profile.rounds

    def trajectory_check(self, profile: Profile) -> Check:
        allowed = int(profile.bad_round_budget * profile.rounds)
        summary = (
            f"{self.flagged} of {len(self.rounds)} committed rounds strayed from the reference; "
            f"{allowed} may."
        )
        figures = {"rounds": len(self.rounds), "flagged": self.flagged, "allowed": float(allowed)}
        return Check(TRAJECTORY, "failed" if self.flagged > allowed else "passed", summary, figures)

    def steering(self) -> Steering:
        blocks, heads = self.conflict.heads.nonzero()
        rates = self.conflict.rates.astype(float).round(3).tolist()
        pairs = list(zip(blocks.tolist(), heads.tolist(), strict=True))
        return Steering(self.wave, rates, pairs, self.policies, self.rounds)


class Wave:
    def __init__(
        self,
        env: Environment,
        profile: Profile,
        anatomy: Anatomy,
        leavers: list[Leaver],
        start: Floats,
        entry: Floats,
        fisher: Floats,
    ) -> None:
        """`entry` leaves the weights in equal slices, one before each step."""
        self.weights = start.copy()
        self._env, self._profile, self._anatomy = env, profile, anatomy
        self._leavers, self._centre, self._fisher = leavers, start.copy(), fisher
        model = env.model
        self._validation = env.validation_rows(model.encoder)
        self._anchor = Anchor(env, model.encoder, model.weights)
        self._critical = dplcp.critical_blocks(env, anatomy, start, self._validation, profile)
        live = model.classes.masking(env.excluded_classes()).live
        self._live = [int(index in live) for index in range(env.classes)]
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
        env, profile, fleet = self._env, self._profile, self._env.fleet_id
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
                profile.bounded_loss,
                self._live,
            )
            for leaver, turn in zip(self._leavers, turns.values(), strict=True)
        }
        with env.asking_all(commits, Commitment) as commitments:
            decoded = sent.decode(len(self.weights))
            references = {leaver.name: self._reference(leaver, decoded) for leaver in self._leavers}
        try:
            for leaver in self._leavers:
                turns[leaver.name].check(commitments[leaver.name], leaver.signing_key)
            reveals = {name: Reveal(turn.withdrawal, number) for name, turn in turns.items()}
            gradients = {}
            for name, opening in env.ask_all(reveals, Opening).items():
                turns[name].check_opening(commitments[name], sent, opening)
                gradients[name] = commitments[name], opening.gradient.decode(len(decoded))
        except Rejected as error:
            raise DeviceFault(f"round {number} was {error}") from error
        return gradients, references

    def _reference(self, leaver: Leaver, weights: Floats) -> Reference:
        return draw_reference(self._env, weights, self._validation, leaver.census, self._profile)

    def _accepted(
        self, leaver: Leaver, commitment: Commitment, gradient: Floats, reference: Reference
    ) -> Floats:
        """The gradient as it may act: nothing, if the round is flagged and dropped."""
        profile, anatomy = self._profile, self._anatomy
        if not leaver.policies:
            leaver.policies = dplcp.block_policies(
                anatomy, self._critical, gradient, reference, profile
            )
        suspect = anatomy.blocks[np.equal(leaver.policies, "suspect")]
        watched = np.union1d(anatomy.heads[leaver.conflict.heads], suspect)
        deviation, tolerance = reference.judge(gradient, watched, profile)
        leaver.rounds.append(WatchedRound(commitment, round(deviation, 5), round(tolerance, 5)))
        dropped = profile.drops_flagged_rounds and profile.verification and deviation > tolerance
        return np.zeros_like(gradient) if dropped else gradient

    def _apply(self, forget: Floats) -> None:
        profile, (rates, stiffness) = self._profile, self._rates()
        for _ in range(profile.steps_per_round):
            self.weights -= self._slice
            self._centre -= self._slice  # or the pull to where it started would undo the slice
            direction = forget
            if profile.anchored:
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
