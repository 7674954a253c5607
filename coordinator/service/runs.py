"""A training run: rounds that survive a crash, then a release if the model is no worse."""

import logging

from coordinator.audit.utility import release_check
from coordinator.fleet.dispatcher import Dispatcher
from coordinator.models import family_of
from coordinator.store.folder import Store
from coordinator.store.ledger import Draft
from coordinator.store.records import Run
from coordinator.training import release
from coordinator.training.environment import Environment
from edge_sdk.common.verification import canary_z
from protocol.errors import RescindError, StorageFault
from protocol.model.manifest import Model

log = logging.getLogger("rescind.training")


class Trainer:
    def __init__(self, store: Store, dispatcher: Dispatcher, env: Environment) -> None:
        self._store, self._dispatcher, self._env = store, dispatcher, env
        self._family = family_of(store.config.network)

    def carry_out(self, run: Run) -> None:
        store = self._store
        try:
            if not run.released and (draft := self._train(run)):
                self._release(run, draft)
        except StorageFault:  # no fault of the run, which goes on from its last round
            raise
        except Exception as error:  # a run's failure must not end the service
            unforeseen, facts = not isinstance(error, RescindError), {"run": run.number}
            log.error("run %d failed: %s", run.number, error, exc_info=unforeseen, extra=facts)
            run.state, run.note = "failed", str(error)
        if store.runs[run.number].released:
            self._ship(run)
        with store.database.transaction():
            store.runs[run.number] = run
            store.ledger.discard_draft()

    def _train(self, run: Run) -> Draft | None:
        store, env, job = self._store, self._env, f"run {run.number}"
        draft = store.ledger.resume(job)
        done = len(draft.commitments) if draft else 0
        run.state, run.curve, run.note = "running", run.curve[:done], ""
        store.runs[run.number] = run
        env.call_quorum()
        draft = draft or self._family.begin_run(env, from_scratch=run.from_scratch)
        for number in range(done, run.rounds):
            if self._gives_way(run):
                return None
            self._family.train_round(env, draft, number, run.rounds)
            run.curve.append(round(env.predictions(draft).macro_f1(), 2))
            if number + 1 < run.rounds:  # the last is stored by its release
                with store.database.transaction():
                    store.ledger.save(draft, job)
                    store.runs[run.number] = run
        return draft

    def _gives_way(self, run: Run) -> bool:
        """What a compromised device taught this run must never be released, so it starts again."""
        urgent = [r for r in self._store.waiting_requests() if r.asked.compromised]
        if urgent:
            run.state, run.curve = "queued", []
            run.note = f"it starts again after request {urgent[0].number}"
        return bool(urgent)

    def _release(self, run: Run, draft: Draft) -> None:
        store = self._store
        model = release.successor(store, draft, store.model.classes)
        judged = model.classes.masking(store.excluded_classes())
        before = release.validation_predictions(store, store.model, judged)
        check = release_check(before, release.validation_predictions(store, model, judged))
        # A model that calls all flows alike, as after a restore without rows, is no standard.
        if check.verdict == "failed" and len(set(before.predicted)) > 1:
            run.state, run.note = "rejected", check.summary
            return
        with store.database.transaction():
            if self._gives_way(run):
                return
            release.put_in_service(store, draft, model, f"training run {run.number}", undoable=True)
            if self._family.learns_canaries:
                self._record_peaks(model, draft)
            run.released, run.note = True, f"model {model.version}"
            store.runs[run.number] = run

    def _ship(self, run: Run) -> None:
        """Whoever hears that the run is published may use its model, here or on a device."""
        self._store.write_files()
        self._dispatcher.announce(wait=True)
        run.state = "published"
        log.info("run %d published %s", run.number, run.note, extra={"run": run.number})

    def _record_peaks(self, model: Model, draft: Draft) -> None:
        for member in self._store.members.values():
            if member.state == "active" and member.source in draft.lineage:
                z = canary_z(model, member.canaries[-1], model.classes.live)
                member.peak_z = max(member.peak_z, z)
                self._store.members[member.name] = member
