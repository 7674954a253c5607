"""A deletion request, from the command to its signed receipt.

The process that was given the command runs `receive`. The one that serves calls `advance` until
the request has ended. Every step is stored, so a restart goes on from any of them, and
`store.records.TRANSITIONS` has the states between them.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from coordinator.audit import kept, utility
from coordinator.audit.decision import Decision, audit, foreseen_refusal
from coordinator.audit.evidence import Claim, Evidence, Planted
from coordinator.audit.sites import is_harmed, sites_check
from coordinator.fleet import bans
from coordinator.fleet.dispatcher import Dispatcher
from coordinator.fleet.enrolment import Entropy
from coordinator.models import family_of
from coordinator.requests import erasure, purge, receipts, scheduler
from coordinator.requests.progress import Overtaken, Tracker
from coordinator.store.folder import Store
from coordinator.store.own_rows import CHECKS
from coordinator.store.records import Request, device_source, is_own_source
from coordinator.store.scores import SiteCells
from coordinator.training import calibration, release
from coordinator.training.environment import Environment, NoQuorum, Participant
from coordinator.training.sites import ask_sites, briefly
from coordinator.unlearning.method import Candidate, Job, Method
from coordinator.unlearning.registry import Methods
from protocol.errors import RescindError, StorageFault
from protocol.model.manifest import Model
from protocol.receipts.statement import Attempt, Check, Cost

log = logging.getLogger("rescind.requests")


@contextmanager
def receive(store: Store, intake: Callable[[], int], *, dry_run: bool = False) -> Iterator[Request]:
    """1. Check and store the request. From here on, its data takes no part in training.

    The block sees the store as it then is, also in a dry run. A device's withdrawal comes in a
    hello instead, and reaches `Intake.withdrawal` by the roster.
    """
    with store.database.transaction(rehearsal=dry_run):
        yield (request := store.requests[intake()])
    if (request.asked.rows or (request.erased and request.erased.own.flows)) and not dry_run:
        store.database.scrub()  # own rows go now, whenever the request is met


def job_for(store: Store, requests: list[Request]) -> Job:
    names = dict.fromkeys(name for r in requests if r.asked.of_devices for name in r.subjects)
    devices = [Participant.of(store.members[name]) for name in names]
    return Job(requests, devices, store.label_of(requests[0]))


class Pipeline:
    def __init__(
        self,
        store: Store,
        dispatcher: Dispatcher,
        env: Environment,
        methods: Methods,
        entropy: Entropy,
    ) -> None:
        self._store, self._dispatcher, self._env, self._methods = store, dispatcher, env, methods
        self._tracker, self._entropy = Tracker(store, dispatcher.now), entropy

    def advance(self, waiting: list[Request]) -> None:
        """Make one attempt, or conclude one that was committed."""
        store = self._store
        # A held model has the data too, and must not be promoted over the removal.
        if purging := next((request for request in waiting if request.sources), None):
            store.end_hold("discarded", f"request {purging.number} has purged its model")
        if committed := [request for request in waiting if request.stage == "shipping"]:
            return self._conclude(committed)
        unsearched = [request for request in waiting if request.awaits_search]
        if unsearched and not any(request.asked.compromised for request in waiting):
            if erasure.search(store, self._dispatcher, unsearched[0]):
                self._settle(unsearched[0])
        elif requests := self._schedule([r for r in waiting if not r.awaits_search]):
            self._attempt(job_for(store, requests), self._methods[requests[0].plan[0]])
        return None

    def resume(self) -> bool:
        """Whether a request that was awaiting devices can go on. It is then in line again."""
        store = self._store
        if not self._awaiting():  # as nearly always, and then no lock is taken
            return False
        with store.database.transaction():
            awaiting = self._awaiting()
            ready = (r for r in awaiting if r.awaits_sites and erasure.is_ready(store, r))
            if request := next(ready, None):
                self._settle(request)
                return True
            stalled = [request for request in awaiting if not request.awaits_sites]
            if goes_on := bool(stalled) and family_of(store.network).can_remove(self._env):
                self._tracker.move(stalled, "scheduled")
            return goes_on

    def _awaiting(self) -> list[Request]:
        return [each for each in self._store.requests.unfinished() if each.state == "awaiting"]

    def _settle(self, request: Request) -> None:
        with self._store.requests.edit(request.number) as stored:
            erasure.settle(self._store, stored, self._methods, self._entropy)

    def _schedule(self, waiting: list[Request]) -> list[Request]:
        """2. Choose the requests that go next, all with the same method ahead of them."""
        tracker = self._tracker
        waiting = [tracker.make_ready(request) for request in waiting]
        self._dispatcher.roster.call(
            [n for r in waiting if r.ended and r.asked.of_devices for n in r.subjects]
        )
        if not (waiting := [request for request in waiting if not request.ended]):
            return []
        batch = scheduler.next_batch(waiting, tracker.alone)
        name = scheduler.common_method(batch)
        if behind := [request for request in batch if request.plan[0] != name]:
            tracker.skip(behind, f"another request about the device needs {name}")
            return []
        tracker.explain_wait(waiting, batch)
        able = []
        for group in scheduler.groups(batch):
            if obstacle := self._obstacle(job_for(self._store, group), self._methods.get(name)):
                tracker.skip(group, obstacle)
            else:
                able += group
        return able

    def _attempt(self, job: Job, method: Method) -> None:
        store, tracker, started = self._store, self._tracker, self._dispatcher.spent()
        try:
            with tracker.watching(job.requests, method.name, self._env) as check_terms:
                candidate = self._unlearn(job, method)
                model, decisions = self._audit(job, method, candidate)
                scores = (
                    {} if _is_refused(decisions) else self._ask_sites(job, method, model, decisions)
                )
                if _is_refused(decisions):
                    return tracker.refuse(job.requests, _refusals(method, decisions))
                with store.database.transaction():
                    check_terms()
                    self._commit(job, method, candidate, model, decisions, started)
                    store.scores[model.version] = scores
        except StorageFault:  # no fault of the method, which is tried again
            raise
        except Overtaken:
            tracker.start_again(job.requests, "it starts again, after a more urgent request")
        except Exception as error:  # no method may end the service or harm the model in it
            if isinstance(error, NoQuorum) and self._env.awaits_quorum():
                return tracker.await_quorum(job.requests)
            if not isinstance(error, RescindError):
                log.exception("%s broke down", method.name)
            attempt = Attempt(method.name, str(error))
            tracker.refuse(job.requests, {request.number: attempt for request in job.requests})

    def _unlearn(self, job: Job, method: Method) -> Candidate:
        """3. The method works on a draft. The model in service stays as it is."""
        self._tracker.move(job.requests, "unlearning", method.name)
        return method.run(job, self._env)

    def _audit(
        self, job: Job, method: Method, candidate: Candidate
    ) -> tuple[Model, dict[int, Decision]]:
        """4. Judge the very bytes that devices would get."""
        store, before = self._store, self._store.model
        self._tracker.move(job.requests, "auditing", method.name)
        classes = before.classes.masking([] if job.label is None else [job.label])
        sign = partial(release.successor, store, candidate.draft, classes)
        # With nothing to take out, no answer may change, so the threshold stays too.
        timeout = briefly(self._env)
        after = calibration.calibrated(store, self._env, sign, timeout) if job.sources else sign()
        return after, audit(before, after, _evidence(store, job.requests, candidate), method.policy)

    def _ask_sites(
        self, job: Job, method: Method, model: Model, decisions: dict[int, Decision]
    ) -> SiteCells:
        """The sites can send a request on to a retraining, but cannot stop one."""
        store, scores = self._store, ask_sites(self._env, model, briefly(self._env))
        checks = kept.compare(store.own_rows[CHECKS], store.model, model)
        for request in job.requests:
            stated = _within_reach(store, request, scores)
            decisions[request.number].checks.append(sites_check(stated, model.classes))
            decisions[request.number].checks.extend([checks.check()] if checks.flows else [])
        leaving = {device.name for device in job.devices}
        others = {name: cells for name, cells in scores.items() if name not in leaving}
        minds_cost = all(
            utility.NAME in method.policy.required[r.asked.scope] for r in job.requests
        )
        if minds_cost and self._env.has_quorum() and is_harmed(others, model.classes):
            for number, decision in decisions.items():
                decisions[number] = replace(decision, refusal="The sites find it clearly worse.")
        return scores

    def _commit(
        self,
        job: Job,
        method: Method,
        candidate: Candidate,
        model: Model,
        decisions: dict[int, Decision],
        started: Cost,
    ) -> None:
        """5. The model, the ledger, the purge and the statement of it all: one transaction."""
        store, draft, cost = self._store, candidate.draft, self._dispatcher.spent(since=started)
        changed = model.description.weights != store.model.description.weights
        if changed and method.policy.strength != "exact":
            draft.drift = draft.drift.plus(removals=len(job.devices))
        before, cause = store.release.entry, f"request {', '.join(map(str, decisions))}"
        if job.sources:
            after = release.put_in_service(store, draft, model, cause)
        else:
            after = release.reissue(store, model, cause)
        store.owes_training |= candidate.needs_training
        for name in candidate.to_pause:
            with store.members.edit(name) as member:
                member.paused = True
        if candidate.to_pause:
            bans.record(store)
        for number, decision in decisions.items():
            with store.requests.edit(number) as request:
                if request.sources:
                    purge.purge(store, request, decision)
                request.move("shipping", "shipping the model")
                request.removal = receipts.statement(
                    store, request, method, candidate, decision, (before, after), cost
                )
                request.were_shown = receipts.is_shown(request, method, decision)

    def _conclude(self, requests: list[Request]) -> None:
        """6. Order the devices to take the model and to wipe. 7. Sign the receipts."""
        store, dispatcher, started = self._store, self._dispatcher, self._dispatcher.spent()
        purge.purge_copies(store, dispatcher, self._env, requests)
        receipts.ship(store, dispatcher, requests)
        receipts.sign(store, dispatcher, requests, dispatcher.spent(since=started))

    def _obstacle(self, job: Job, method: Method | None) -> str | None:
        if method is None:
            return "the serving program was not given this method"
        if any(request.asked.scope not in method.policy.required for request in job.requests):
            return "it does not serve this kind of request"
        own = any(map(is_own_source, job.sources & self._store.ledger.lineage))
        if own and "own" not in method.policy.required:
            return "it cannot take the coordinator's own rows out"
        if obstacle := method.obstacle(job, self._env):
            return obstacle
        evidence = _evidence(self._store, job.requests)
        refusals = (
            foreseen_refusal(self._store.model, claim, evidence, method.policy)
            for claim in evidence.claims.values()
        )
        return next(filter(None, refusals), None)


def _within_reach(store: Store, request: Request, scores: SiteCells) -> SiteCells:
    """A receipt that a confined token can fetch has no score of the groups that it cannot see."""
    confined = [set(token.groups) for token in store.tokens.values() if token.groups]
    members, subjects = store.members_in_brief.values() if confined else [], request.asked.subjects
    concerned = {member.group for member in members if member.pseudonym in subjects}
    if not (concerned and any(concerned <= groups for groups in confined)):
        return scores
    return {m.name: scores[m.name] for m in members if m.group in concerned and m.name in scores}


def _is_refused(decisions: dict[int, Decision]) -> bool:
    return any(decision.refusal for decision in decisions.values())


def _refusals(method: Method, decisions: dict[int, Decision]) -> dict[int, Attempt]:
    reason = "another request about the device was refused"
    return {n: Attempt(method.name, d.refusal or reason, d.checks) for n, d in decisions.items()}


def _evidence(
    store: Store, requests: list[Request], candidate: Candidate | None = None
) -> Evidence:
    """For the audit, which alone gets the canaries. Without a `candidate`, no method has run."""
    reported = candidate.evidence if candidate else {}
    return Evidence(
        claims={r.number: _claim(store, r, reported.get(r.number, [])) for r in requests},
        lineage=frozenset(candidate.draft.lineage) if candidate else store.ledger.lineage,
        seed=store.own_rows["seed"],
        validation=store.own_rows["validation"],
        base=store.ledger.base,
        excluded=store.excluded_classes(),
    )


def _claim(store: Store, request: Request, reported: list[Check]) -> Claim:
    scope, sources = request.asked.scope, frozenset(request.sources)
    tested = request.asked.of_devices and family_of(store.network).learns_canaries
    planted = _planted(store, request.subjects, sources & store.ledger.lineage) if tested else []
    return Claim(scope, sources, request.strict, store.label_of(request), planted, reported)


def _planted(store: Store, names: list[str], at_stake: frozenset[str]) -> list[Planted]:
    return [
        Planted(
            member.pseudonym,
            [c for c in member.canaries if device_source(member.pseudonym, c.version) in at_stake],
            member.peak_z,
        )
        for member in map(store.member, names)
        if any(map(member.is_source, at_stake))
    ]
