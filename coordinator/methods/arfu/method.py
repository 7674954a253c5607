"""The method from end to end: survey, waves, recovery, and the evidence for the audit."""

from functools import partial

import msgspec
import numpy as np

from coordinator.audit.decision import Policy
from coordinator.learning.anchor import Anchor
from coordinator.learning.exchange import DeviceFault, ask_all
from coordinator.learning.recovery import recover, recovery_notes
from coordinator.learning.schedule import cosine
from coordinator.methods.arfu import conflicts, fusion, membership, support
from coordinator.methods.arfu.anatomy import Anatomy
from coordinator.methods.arfu.attribution import Attribution, attribute, find_conflict
from coordinator.methods.arfu.leaver import TRAJECTORY, Leaver
from coordinator.methods.arfu.profiles import CALIBRATED, Profile
from coordinator.methods.arfu.sculpting import Wave
from coordinator.networks.catalogue import TRANSFORMERS
from coordinator.removal.case import Candidate, Case, Method
from coordinator.state.ledger import HOUSE, to_float
from edge_sdk.training import Adam
from protocol.arrays import Floats
from protocol.errors import RescindError
from protocol.steps import Census, Exposure, Infer, Survey
from protocol.tensors import Tensor

_PAPER_NOTE = "As published, the method only pushes against the rows that the device holds now."


def arfu(profile: Profile) -> Method:
    checks = (
        (TRAJECTORY, "utility", "canaries") if profile.calibrated else (TRAJECTORY, fusion.BELIEF)
    )
    required = checks if profile.verification else ()
    policy = Policy("approximate", {"device": required, "rows": required}, fuse=fusion.belief_check)
    return Method("arfu", policy, partial(_run, profile), _obstacle)


def _obstacle(case: Case) -> str | None:
    if case.context.store.config.network not in TRANSFORMERS:
        return "the model has no attention heads"
    return case.absence()


def _run(profile: Profile, case: Case) -> Candidate:
    anatomy = Anatomy.of(case.context.network)
    if anatomy is None:
        raise RescindError("the model has no attention heads")
    return _Unlearning(case, profile, anatomy).run()


class _Unlearning:
    def __init__(self, case: Case, profile: Profile, anatomy: Anatomy) -> None:
        self._case, self._profile, self._anatomy = case, profile, anatomy
        self._context, self._rare = case.context, case.context.store.config.rare
        self._draft = case.context.store.ledger.draft()

    def run(self) -> Candidate:
        context, profile, draft = self._context, self._profile, self._draft
        attribution = self._attribute()
        leavers = self._survey(attribution)
        self._require_exposure([x for x in leavers if x.request.demand.scope == "rows"])
        candidate = Candidate(draft, msgspec.structs.asdict(profile))
        if self._sculpt(leavers, attribution):
            if not profile.calibrated:
                candidate.notes.append(_PAPER_NOTE)
                self._case.close_entries(candidate)
            self._settle()
            if profile.recovery:
                rounds = recover(context, draft, [leaver.name for leaver in leavers])
                candidate.settings["recovery_rounds"] = rounds
                candidate.notes += recovery_notes(rounds)
            candidate.notes += support.thin_class_notes(context, draft.weights)
            for leaver, exposure in zip(leavers, self._attack(leavers), strict=False):
                candidate.evidence[leaver.request.number] = [membership.membership_check(exposure)]
        for leaver in leavers:
            candidate.evidence.setdefault(leaver.request.number, []).insert(
                0, leaver.trajectory_check(profile)
            )
            candidate.steering[leaver.request.number] = leaver.steering()
        return candidate

    def _attribute(self) -> Attribution:
        self._context.progress("attributing heads", 0)
        rows = self._context.validation_rows(self._draft.encoder)
        return attribute(self._context, self._anatomy, self._draft.weights, rows)

    def _survey(self, attribution: Attribution) -> list[Leaver]:
        case, leavers = self._case, []
        surveys = {request.subjects[0]: Survey(request.withdrawal) for request in case.requests}
        censuses = ask_all(self._context, surveys, Census)
        for request, member in zip(case.requests, case.members, strict=True):
            census = censuses[member.name]
            if len(census.counts) != self._context.classes or not any(census.counts):
                raise DeviceFault("its class counts make no sense")
            conflict = find_conflict(attribution, census, self._rare, self._profile)
            leavers.append(Leaver(request, member, census, conflict))
        return leavers

    def _require_exposure(self, leavers: list[Leaver]) -> None:
        if self._profile.calibrated and not all(map(membership.is_exposed, self._attack(leavers))):
            raise RescindError(
                "skipped, because a membership attack cannot find the rows even now, "
                "so there is nothing to steer against"
            )

    def _sculpt(self, leavers: list[Leaver], attribution: Attribution) -> bool:
        """Whether every device kept within its budget of flagged rounds."""
        context, profile, draft = self._context, self._profile, self._draft
        thin, waiting, number = support.thin_classes(context), leavers, 0
        while waiting:
            touched = [{index for index in thin if x.census.counts[index]} for x in waiting]
            chosen = conflicts.next_wave(
                [x.conflict.heads for x in waiting], touched, profile.overlap
            )
            running = [waiting[index] for index in chosen]
            waiting = [leaver for index, leaver in enumerate(waiting) if index not in chosen]
            number += 1
            start = draft.weights
            entry = self._take_out(running)
            wave = Wave(context, profile, self._anatomy, running, start, entry, attribution.fisher)
            for leaver in running:
                leaver.wave = number
            ahead = ", ".join(str(leaver.request.number) for leaver in running)
            context.waits = {
                x.request.number: f"it shares heads or a thin rare class with request {ahead}"
                for x in waiting
            }
            for done in range(profile.rounds):
                context.progress(f"round {done + 1} of {profile.rounds}", done / profile.rounds)
                wave.run_round(done + 1)
                self._refuse_camouflage(running)
                if any(leaver.over_budget(profile) for leaver in running):
                    return False
            owners = [HOUSE] if profile.calibrated else [x.member.pseudonym for x in running]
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
        ledger, draft = self._context.store.ledger, self._draft
        entries = [
            ledger.take_out(draft, x.member.pseudonym) for x in leavers if self._profile.calibrated
        ]
        return to_float(sum(entries, np.zeros_like(draft.total)))

    def _refuse_camouflage(self, leavers: list[Leaver]) -> None:
        """An honest gradient of odd rows passes every later check, and may teach their opposite."""
        if self._profile.calibrated and any("suspect" in leaver.policies for leaver in leavers):
            raise RescindError(
                "the rows are unlike others of their classes, "
                "so pushing against them could wake a backdoor"
            )

    def _settle(self) -> None:
        """Ascent also turns the model against the device's whole class mix; this turns it back."""
        context, draft = self._context, self._draft
        anchor, start = Anchor(context, draft.encoder, self._case.before.weights), draft.weights
        weights, adam = start.copy(), Adam(len(start))
        rates = cosine(self._profile.learning_rate, self._profile.settling_steps)
        for step, rate in enumerate(rates):
            weights -= rate * adam.direction(anchor.gradient(weights))
            context.progress("settling", step / len(rates))
        draft.book(HOUSE, weights - start)

    def _attack(self, leavers: list[Leaver]) -> list[Exposure]:
        if not (leavers and self._profile.verification and self._profile.shadows):
            return []
        shadows = membership.shadow_models(self._context, self._profile.shadows)
        deployed = Tensor.encode(self._draft.weights, "float16")
        steps = {x.name: Infer(x.request.withdrawal, shadows, deployed) for x in leavers}
        exposures = ask_all(self._context, steps, Exposure)
        return [exposures[leaver.name] for leaver in leavers]


ARFU = arfu(CALIBRATED)
