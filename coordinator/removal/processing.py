"""Drive requests through their methods: try, audit, then deploy or escalate."""

import logging
from collections.abc import Mapping
from functools import partial

from coordinator.audit.decision import audit, foreseen_refusal
from coordinator.comms.dispatch import Patience
from coordinator.learning import releasing
from coordinator.learning.context import Context
from coordinator.removal import deployment, receipts, scheduling
from coordinator.removal.case import Case, Method
from coordinator.removal.evidence import gather
from coordinator.state.lifecycle import RequestState
from coordinator.state.records import Request
from protocol.errors import RescindError, StorageFault
from protocol.statement import Attempt, Cost

_PROGRESS_PAUSE = 0.5

log = logging.getLogger("rescind.requests")


class _Overtaken(Exception):
    """The operator has asked for something that the attempt in hand cannot honour."""


class Processor:
    def __init__(self, context: Context, methods: Mapping[str, Method]) -> None:
        self._context, self._store, self._methods = context, context.store, methods
        self._alone: set[int] = set()
        self._next_progress = 0.0

    def advance(self, waiting: list[Request]) -> None:
        """Make one attempt. Everything is stored, so a restart goes on from any point."""
        if unsigned := [request for request in waiting if request.removal]:
            return receipts.conclude(self._context, unsigned)
        waiting = [self._ready(request) for request in waiting]
        if not (waiting := [request for request in waiting if not request.ended]):
            return
        batch = scheduling.next_batch(waiting, self._alone)
        if self._align(batch):
            return
        self._explain_wait(waiting, batch)
        able = [
            request
            for group in scheduling.groups(batch)
            if self._can_start(group)
            for request in group
        ]
        if able:
            self._attempt(Case(self._context, able), self._methods[able[0].plan[0]])

    def _ready(self, request: Request) -> Request:
        if request.state == "scheduled":
            return request
        if request.plan:
            return self._move(request, "scheduled")
        last = request.attempts[-1]
        log.error(
            "request %d is unmet: %s",
            request.number,
            last.refusal,
            extra={"request": request.number},
        )
        failed = self._move(request, "failed", f"{last.method}: {last.refusal}")
        if request.demand.of_devices:
            self._context.fleet.roster.call(request.subjects)
        return failed

    def _explain_wait(self, waiting: list[Request], batch: list[Request]) -> None:
        reason = f"it waits for request {batch[0].number}"
        with self._store.database.transaction():
            for request in waiting:
                if request not in batch and request.activity != reason:
                    self._move(request, "scheduled", reason)

    def _align(self, batch: list[Request]) -> bool:
        """Bring a device's requests to one method. Whether any had to give one up."""
        name = scheduling.common_method(batch)
        behind = [request for request in batch if request.plan[0] != name]
        for request in behind:
            reason = f"skipped, because another request about the device needs {name}"
            self._escalate(request, Attempt(request.plan[0], reason))
        return bool(behind)

    def _can_start(self, group: list[Request]) -> bool:
        name = group[0].plan[0]
        if obstacle := self._obstacle(Case(self._context, group), self._methods.get(name)):
            for request in group:
                self._escalate(request, Attempt(name, f"skipped, because {obstacle}"))
        return not obstacle

    def _obstacle(self, case: Case, method: Method | None) -> str | None:
        if method is None:
            return "the serving program was not given this method"
        if any(request.demand.scope not in method.policy.required for request in case.requests):
            return "it does not serve this kind of request"
        if obstacle := method.obstacle(case):
            return obstacle
        evidence = gather(self._store, case.requests)
        refusals = (
            foreseen_refusal(case.before, claim, evidence, method.policy)
            for claim in evidence.claims.values()
        )
        return next(filter(None, refusals), None)

    def _attempt(self, case: Case, method: Method) -> None:
        context, store, started = self._context, self._store, self._spent()
        terms = self._terms(case.requests, self._store.requests.unfinished())
        self._move_all(case, "unlearning", method.name)

        def check_terms() -> None:
            stored = [store.requests[request.number] for request in case.requests]
            if self._terms(stored, store.requests.unfinished()) != terms:
                raise _Overtaken

        def report(activity: str, share: float) -> None:
            if self._report(case, f"{method.name}: {activity}", share):
                check_terms()

        context.on_progress, context.patience = report, Patience(partial(self._others_wait, case))
        try:
            candidate = method.run(case)
            self._move_all(case, "auditing", method.name)
            after = releasing.successor(store, candidate.draft, case.classes_after)
            evidence = gather(store, case.requests, candidate)
            decisions = audit(case.before, after, evidence, method.policy)
            if any(decision.refusal for decision in decisions.values()):
                reason = "another request about the device was refused"
                attempts = {
                    number: Attempt(method.name, decision.refusal or reason, decision.checks)
                    for number, decision in decisions.items()
                }
                return self._refuse(case, attempts)
            with store.database.transaction():
                check_terms()
                deployment.commit(case, method, candidate, after, decisions, self._spent(started))
        except StorageFault:  # no fault of the method, which is tried again
            raise
        except _Overtaken:
            store.ledger.discard_draft()
            self._move_all(case, "scheduled", "it starts again, after a more urgent request")
        except Exception as error:  # no method may end the service or harm the model in it
            if not isinstance(error, RescindError):
                log.exception("%s broke down", method.name)
            self._refuse(case, {r.number: Attempt(method.name, str(error)) for r in case.requests})
        finally:
            context.on_progress, context.waits = lambda activity, share: None, {}

    @staticmethod
    def _terms(requests: list[Request], unfinished: list[Request]) -> object:
        """What was asked, and who is distrusted: nothing that they taught since may be released."""
        asked = [(request.plan, request.strict) for request in requests]
        return asked, [request.number for request in unfinished if request.demand.compromised]

    def _others_wait(self, case: Case, awaited: set[str]) -> bool:
        own = awaited if case.requests[0].demand.of_devices else set(case.requests[0].subjects)
        others = (r for r in self._store.waiting_requests() if not own.issuperset(r.subjects))
        return any(others) or bool(self._store.runs.unfinished())

    def _refuse(self, case: Case, attempts: dict[int, Attempt]) -> None:
        self._store.ledger.discard_draft()
        if len(scheduling.groups(case.requests)) > 1:
            self._alone.update(attempts)
            self._move_all(case, "scheduled", "the merged attempt failed, so it goes alone")
        else:
            for request in case.requests:
                self._escalate(request, attempts[request.number])

    def _escalate(self, request: Request, attempt: Attempt) -> None:
        self._alone.discard(request.number)
        with self._store.requests.edit(request.number) as stored:
            stored.plan = [name for name in stored.plan if name != attempt.method]
            # That the data did train the model is the normal case, and no news.
            if attempt.method != "discard":
                stored.attempts.append(attempt)
                facts = {"request": request.number, "method": attempt.method}
                log.warning("request %d, %s: %s", *facts.values(), attempt.refusal, extra=facts)
            stored.move("escalated", attempt.refusal)

    def _move(self, request: Request, state: RequestState, activity: str = "") -> Request:
        with self._store.requests.edit(request.number) as stored:
            stored.move(state, activity)
        return stored

    def _move_all(self, case: Case, state: RequestState, activity: str) -> None:
        with self._store.database.transaction():
            for request in case.requests:
                self._move(request, state, activity)

    def _report(self, case: Case, activity: str, share: float) -> bool:
        """Whether it was time to."""
        if (moment := self._context.fleet.now()) < self._next_progress:
            return False
        self._next_progress = moment + _PROGRESS_PAUSE
        with self._store.database.transaction():
            for request in case.requests:
                with self._store.requests.edit(request.number) as stored:
                    wait = self._context.waits.get(request.number)
                    stored.activity, stored.progress = wait or activity, 0.0 if wait else share
        return True

    def _spent(self, since: Cost | None = None) -> Cost:
        fleet, since = self._context.fleet, since or Cost()
        return Cost(
            round(fleet.now() - since.seconds, 3),
            fleet.channel.bytes_moved - since.bytes,
            fleet.device_steps - since.device_steps,
        )
