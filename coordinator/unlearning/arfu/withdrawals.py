"""The method from end to end: survey, waves, recovery, and the evidence for the audit."""

import numpy as np

from coordinator.models.neural.base import network_of
from coordinator.store.ledger import HOUSE, to_float
from coordinator.training.environment import DeviceFault, Environment
from coordinator.training.learning_rates import cosine
from coordinator.unlearning.arfu import lira, scheduler
from coordinator.unlearning.arfu.ahag import Attribution, attribute, find_conflict
from coordinator.unlearning.arfu.anatomy import Anatomy
from coordinator.unlearning.arfu.profiles import Profile
from coordinator.unlearning.arfu.rounds import Leaver, Wave
from coordinator.unlearning.method import Candidate, Job, call_fleet, close_entries
from coordinator.unlearning.repair import Anchor, recover
from edge_sdk.common.learning.training import Adam
from protocol.arrays import Floats
from protocol.errors import Unmet
from protocol.model.tensors import Tensor
from protocol.wire.steps import Census, Exposure, Infer, Survey

_PAPER_NOTE = "As published, the method only pushes against the rows that the device holds now."


class Withdrawals:
    def __init__(self, job: Job, env: Environment, profile: Profile) -> None:
        anatomy = Anatomy.of(network_of(env))
        if anatomy is None:
            raise Unmet("the model has no attention heads")
        self._job, self._env, self._profile, self._anatomy = job, env, profile, anatomy
        self._rare, self._draft = env.rare_classes, env.ledger.draft()

    def run(self) -> Candidate:
        env, profile, draft = self._env, self._profile, self._draft
        call_fleet(self._job, env)
        attribution = self._attribute()
        leavers = self._survey(attribution)
        self._require_exposure([x for x in leavers if x.request.asked.scope == "rows"])
        candidate = Candidate(draft, profile.settings())
        if self._run_waves(leavers, attribution):
            if not profile.subtracts_entry:
                candidate.notes.append(_PAPER_NOTE)
                close_entries(self._job, env, candidate)
            self._settle()
            if profile.recovery:
                recover(self._job, env, candidate)
            candidate.notes += scheduler.thin_class_notes(env, draft.weights)
            for leaver, exposure in zip(leavers, self._attack(leavers), strict=False):
                candidate.evidence[leaver.request.number] = [lira.membership_check(exposure)]
        for leaver in leavers:
            candidate.evidence.setdefault(leaver.request.number, []).insert(
                0, leaver.trajectory_check(profile)
            )
            candidate.steering[leaver.request.number] = leaver.steering()
        return candidate

    def _attribute(self) -> Attribution:
        self._env.progress("attributing heads", 0)
        rows = self._env.validation_rows(self._draft.encoder)
        return attribute(self._env, self._anatomy, self._draft.weights, rows)

    def _survey(self, attribution: Attribution) -> list[Leaver]:
        job, leavers = self._job, []
        surveys = {request.subjects[0]: Survey(request.withdrawal) for request in job.requests}
        censuses = self._env.ask_all(surveys, Census)
        for request, device in zip(job.requests, job.devices, strict=True):
            census = censuses[device.name]
            if len(census.counts) != self._env.classes or not any(census.counts):
                raise DeviceFault("its class counts make no sense")
            conflict = find_conflict(attribution, census, self._rare, self._profile)
            leavers.append(Leaver(request, device, census, conflict))
        return leavers

    def _require_exposure(self, leavers: list[Leaver]) -> None:
        if self._profile.needs_exposure and not all(map(lira.is_exposed, self._attack(leavers))):
            raise Unmet(
                "skipped, because a membership attack cannot find the rows even now, "
                "so there is nothing to steer against"
            )

    def _run_waves(self, leavers: list[Leaver], attribution: Attribution) -> bool:
        """Whether every device kept within its budget of flagged rounds."""
        env, profile, draft = self._env, self._profile, self._draft
        thin, waiting, number = scheduler.thin_classes(env), leavers, 0
        while waiting:
            touched = [{index for index in thin if x.census.counts[index]} for x in waiting]
            chosen = scheduler.next_wave(
                [x.conflict.heads for x in waiting], touched, profile.overlap
            )
            running = [waiting[index] for index in chosen]
            waiting = [leaver for index, leaver in enumerate(waiting) if index not in chosen]
            number += 1
            start = draft.weights
            entry = self._take_out(running)
            wave = Wave(env, profile, self._anatomy, running, start, entry, attribution.fisher)
            for leaver in running:
                leaver.wave = number
            ahead = ", ".join(str(leaver.request.number) for leaver in running)
            env.waits = {
                x.request.number: f"it shares heads or a thin rare class with request {ahead}"
                for x in waiting
            }
            for done in range(profile.rounds):
                env.progress(f"round {done + 1} of {profile.rounds}", done / profile.rounds)
                wave.run_round(done + 1)
                self._refuse_camouflage(running)
                if any(leaver.over_budget(profile) for leaver in running):
                    return False
            owners = [HOUSE] if profile.subtracts_entry else [x.device.pseudonym for x in running]
            edit = (wave.weights - draft.weights) / np.float32(len(owners))
            for owner in owners:
                draft.book(owner, edit)
            if waiting:
                attribution = self._attribute()
                for leaver in waiting:
                    leaver.conflict = find_conflict(attribution, leaver.census, self._rare, profile)
        return True

    def _take_out(self, leavers: list[Leaver]) -> Floats:
        """All that the devices ever added, whatever rows they hold now. The paper leaves it in."""
        ledger, draft = self._env.ledger, self._draft
        entries = [
            ledger.take_out(draft, x.device.pseudonym)
            for x in leavers
            if self._profile.subtracts_entry
        ]
        return to_float(sum(entries, np.zeros_like(draft.total)))

    def _refuse_camouflage(self, leavers: list[Leaver]) -> None:
        """An honest gradient of odd rows passes every later check, and may teach their opposite."""
        if self._profile.refuses_suspects and any(
            "suspect" in leaver.policies for leaver in leavers
        ):
            raise Unmet(
                "the rows are unlike others of their classes, "
                "so pushing against them could wake a backdoor"
            )

    def _settle(self) -> None:
        """Ascent also turns the model against the device's whole class mix; this turns it back."""
        env, draft = self._env, self._draft
        anchor, start = Anchor(env, draft.encoder, env.model.weights), draft.weights
        weights, adam = start.copy(), Adam(len(start))
        rates = cosine(self._profile.learning_rate, self._profile.settling_steps)
        for step, rate in enumerate(rates):
            weights -= rate * adam.direction(anchor.gradient(weights))
            env.progress("settling", step / len(rates))
        draft.book(HOUSE, weights - start)

    def _attack(self, leavers: list[Leaver]) -> list[Exposure]:
        if not (leavers and self._profile.verification and self._profile.shadows):
            return []
        shadows = lira.shadow_models(self._env, self._profile.shadows)
        deployed = Tensor.encode(self._draft.weights, "float16")
        steps = {x.name: Infer(x.request.withdrawal, shadows, deployed) for x in leavers}
        exposures = self._env.ask_all(steps, Exposure)
        return [exposures[leaver.name] for leaver in leavers]
