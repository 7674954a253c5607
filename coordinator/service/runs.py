"""A training run: rounds that survive a crash, and then the release gate."""

import logging
from functools import partial

from msgspec.structs import replace

from coordinator.fleet.dispatcher import Dispatcher, Timeout
from coordinator.incidents.notices import notices
from coordinator.models import family_of
from coordinator.models.family import Founding
from coordinator.service import publishing, schedule
from coordinator.service.judging import not_judged, note_objections, rule_on
from coordinator.store.folder import Store
from coordinator.store.ledger import Draft
from coordinator.store.own_rows import NO_SEED_ROWS
from coordinator.store.records import Member, ModelSpec, Run
from coordinator.store.scores import HELD, LATEST
from coordinator.training import calibration, release
from coordinator.training.environment import Environment, Switch
from coordinator.training.sites import ask_corrections, ask_sites
from coordinator.wording import abridged
from protocol.errors import RescindError, StorageFault, WrongState

log = logging.getLogger("rescind.training")


class Trainer:
    def __init__(self, store: Store, dispatcher: Dispatcher, env: Environment) -> None:
        self._store, self._dispatcher, self._env = store, dispatcher, env
        self._paused_before, self._replaced = set[str](), ""
        self._offered = dict[str, list[int]](), 0

    def carry_out(self, run: Run) -> None:
        store = self._store
        try:
            if not run.released and (trained := self._train(run)):
                self._judge(run, *trained)
        except StorageFault:  # no fault of the run, which goes on from its last round
            raise
        except Exception as error:  # a run's failure must not end the service
            unforeseen, facts = not isinstance(error, RescindError), {"run": run.number}
            log.error("run %d failed: %s", run.number, error, exc_info=unforeseen, extra=facts)
            run.state, run.note = "failed", str(error)
        if run.state == "held":
            return log.warning(
                "run %d is held. %s", run.number, run.note, extra={"run": run.number}
            )
        if store.runs[run.number].released:
            self._ship(run)
        with store.database.transaction():
            store.runs[run.number] = run
            store.ledger.discard_draft()

    def evaluate(self) -> None:
        """The held model beside the one in service, or else that one alone."""
        store = self._store
        self._env.call_quorum()
        with store.database.transaction():
            served, held = store.model, store.held
            draft = held and store.ledger.resume(publishing.job_name(store.runs[held.run]))
        judged = served
        if held and draft:
            judged = release.successor(store, draft, served.classes, held.spec)
        scores = ask_sites(self._env, judged, self._timeout(for_all=False))
        corrected = ask_corrections(self._env, self._timeout(for_all=False))
        with store.database.transaction():
            if scores and (store.model.version, store.held) == (served.version, held):
                store.scores.keep(HELD if held else LATEST, scores, corrected)
                if held:
                    note_objections(store, scores)

    def _train(self, run: Run) -> tuple[Draft, ModelSpec | None] | None:
        store, env, job = self._store, self._env, publishing.job_name(run)
        self._replaced = f"It replaced the held run {held.run}." if (held := store.held) else ""
        store.end_hold("discarded", f"run {run.number} has taken its place")
        # A switch starts again after a crash, since its graphs are stored only with its result.
        # So does any run while a device is paused, which it may not have been before the crash.
        draft, spec = None if run.switch_to or self._paused() else store.ledger.resume(job), None
        self._paused_before = self._paused()
        done = len(draft.commitments) if draft else 0
        run.state, run.curve, run.note = "running", run.curve[:done], ""
        store.runs[run.number] = run
        family, env.timeout = family_of(run.switch_to or store.network), self._timeout()
        try:
            if run.switch_to:
                draft, spec = self._begin_switch(run.switch_to)
            env.call_quorum()
            self._offered = schedule.rows_on_offer(store, env)
            store.left_out -= self._offered[0].keys()  # they get one, whatever comes of it
            draft = draft or family.begin_run(env, from_scratch=run.from_scratch)
            for number in range(done, run.rounds):
                if self._gives_way(run):
                    return None
                draft = family.train_round(env, draft, number, run.rounds)
                run.curve.append(round(env.predictions(draft).macro_f1(), 2))
                if number + 1 < run.rounds:  # the last is stored by its release
                    with store.database.transaction():
                        store.ledger.save(draft, job)
                        store.runs[run.number] = run
        finally:
            env.switch = None
        return draft, spec

    def _begin_switch(self, network: str) -> tuple[Draft, ModelSpec]:
        store, env, family = self._store, self._env, family_of(network)
        family.prepare(env.compute)
        usual, classes, source = family.recipe(network), store.model.classes, env.own_source
        recipe = replace(
            store.recipe,
            rounds=usual.rounds,
            gradient_rounds=usual.gradient_rounds,
            learning_rate=usual.learning_rate,
            tilt=usual.tilt,
        )
        if not family.can_start_from(rows := env.raw_seed_rows()):
            raise WrongState(NO_SEED_ROWS)
        draft, graphs = family.found(
            Founding(network, env.schema, classes, rows, source, recipe, env.random, env.compute)
        )
        spec = ModelSpec(network, graphs, recipe)
        env.switch = Switch(release.successor(store, draft, classes, spec), recipe)
        self._dispatcher.channel.limit_messages(family.largest_reply(env.model))
        return draft, spec

    def _timeout(self, *, for_all: bool = True) -> Timeout:
        """The largest site is the slowest, and matters most. But it keeps no removal waiting."""
        return Timeout(lambda _: bool(self._store.waiting_requests()), for_all=for_all)

    def _gives_way(self, run: Run) -> bool:
        """What a compromised or paused device taught it is never released: it starts again."""
        urgent = [r for r in self._store.waiting_requests() if r.asked.compromised]
        if urgent:
            run.state, run.curve = "queued", []
            run.note = f"it starts again after request {urgent[0].number}"
        elif newly := sorted(self._paused() - self._paused_before):
            run.state, run.curve = "queued", []
            run.note = f"it starts again without {abridged(newly)}"
        return run.state == "queued"

    def _paused(self) -> set[str]:
        return {member.name for member in self._store.members.values() if member.paused}

    def _judge(self, run: Run, draft: Draft, spec: ModelSpec | None) -> None:
        store = self._store
        sign = partial(release.successor, store, draft, store.model.classes, spec)
        model = calibration.calibrated(store, self._env, sign, self._timeout(for_all=False))
        scores = ask_sites(self._env, model, self._timeout(for_all=False))
        ruling = rule_on(store, model, scores)
        unjudged = not_judged(store, scores) if scores else ""
        notes = [ruling.note, *draft.notes, self._left_out(draft), unjudged, self._replaced]
        note = " ".join(filter(None, notes))
        noticed = notices(store, family_of(model.description.network), draft)
        with store.database.transaction():
            if self._gives_way(run):
                return
            store.notices = noticed
            note_objections(store, scores)
            schedule.note_offered(store, self._offered)
            if run.hold or ruling.outcome == "held":
                publishing.hold(store, run, draft, spec, scores)
                run.state, run.note = "held", note
            elif ruling.outcome == "rejected":
                run.state, run.note = "rejected", note
            else:
                version = publishing.publish(store, run, draft, spec, scores).version
                run.released, run.note = True, f"model {version}. {note}".removesuffix(". ")
            store.runs[run.number] = run

    def _left_out(self, draft: Draft) -> str:
        """A word on the devices that have taught the model in service, but not this one."""
        ledger = self._store.ledger

        def has_part(member: Member) -> bool:
            is_counted = not draft.totals or ledger.statistics_of(draft, member.pseudonym)
            return member.source in draft.lineage and bool(is_counted)

        taught, members = ledger.lineage, self._store.members.values()
        staying = (m for m in members if m.state == "active" and m.source in taught)
        names = [member.name for member in staying if not has_part(member)]
        return (
            f"What {abridged(names)} taught is left out, until a run in which it takes part."
            if names
            else ""
        )

    def _ship(self, run: Run) -> None:
        """Whoever hears that the run is published may use its model, here or on a device."""
        self._store.write_files()
        self._dispatcher.announce(wait=True)
        run.state = "published"
        log.info("run %d published %s", run.number, run.note, extra={"run": run.number})
