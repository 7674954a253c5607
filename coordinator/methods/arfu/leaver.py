"""One withdrawal on its way through the rounds."""

from dataclasses import dataclass, field

from coordinator.methods.arfu.attribution import Conflict
from coordinator.methods.arfu.probing import Policy
from coordinator.methods.arfu.profiles import Profile
from coordinator.state.records import Member, Request
from protocol.statement import Check, Steering, WatchedRound
from protocol.steps import Census

TRAJECTORY = "trajectory"


@dataclass
class Leaver:
    request: Request
    member: Member
    census: Census
    conflict: Conflict
    wave: int = 0
    policies: list[Policy] = field(default_factory=list)
    rounds: list[WatchedRound] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.member.name

    @property
    def signing_key(self) -> bytes:
        """The one that signed the withdrawal, which is the one that the receipt names."""
        consent = self.request.demand.consent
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
