"""Drive requests through their methods: try, audit, then deploy or escalate."""

import logging
from collections.abc import Mapping

from coordinator.audit.trial import Trial, foreseen_refusal
from coordinator.learning.context import Context
from coordinator.removal import deployment, receipts, scheduling
from coordinator.removal.case import Case, Method
from coordinator.state.lifecycle import RequestState
from coordinator.state.records import Request
from protocol.errors import RescindError, StorageFault
from protocol.statement import Attempt, Cost

_PROGRESS_PAUSE = 0.5

log = logging.getLogger("rescind.requests")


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
        if (method := self._methods.get(batch[0].plan[0])) is None:
            unknown = "skipped, because the serving program was not given this method"
            return self._escalate(batch[0], Attempt(batch[0].plan[0], unknown))
        self._explain_wait(waiting, batch)
        able = [request for request in batch if self._can_start(request, method)]
        if able:
            self._attempt(Case(self._context, able), method)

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

    def _can_start(self, request: Request, method: Method) -> bool:
        case = Case(self._context, [request])
        if obstacle := method.obstacle(case) or foreseen_refusal(case, method):
            self._escalate(request, Attempt(method.name, f"skipped, because {obstacle}"))
        return not obstacle

    def _attempt(self, case: Case, method: Method) -> None:
        context, started = self._context, self._spent()
        self._move_all(case, "unlearning", method.name)
        context.on_progress = lambda activity, share: self._report(
            case, f"{method.name}: {activity}", share
        )
        try:
            candidate = method.run(case)
            self._move_all(case, "auditing", method.name)
            trial = Trial(case, method, candidate)
            audits = {request.number: trial.audit(request) for request in case.requests}
        except StorageFault:  # no fault of the method, which is tried again
            raise
        except Exception as error:  # no method may end the service or harm the model in it
            if not isinstance(error, RescindError):
                log.exception("%s broke down", method.name)
            return self._refuse(
                case, {r.number: Attempt(method.name, str(error)) for r in case.requests}
            )
        finally:
            context.on_progress, context.waits = lambda activity, share: None, {}
        if any(audit.refusal for audit in audits.values()):
            return self._refuse(
                case, {n: Attempt(method.name, a.refusal, a.checks) for n, a in audits.items()}
            )
        now = self._spent()
        cost = Cost(
            round(now.seconds - started.seconds, 3),
            now.bytes - started.bytes,
            now.device_steps - started.device_steps,
        )
        deployment.commit(trial, audits, cost)

    def _refuse(self, case: Case, attempts: dict[int, Attempt]) -> None:
        self._store.ledger.discard_draft()
        if len(case.requests) > 1:
            self._alone.update(attempts)
            self._move_all(case, "scheduled", "the merged attempt failed, so it goes alone")
        else:
            self._escalate(case.requests[0], attempts[case.requests[0].number])

    def _escalate(self, request: Request, attempt: Attempt) -> None:
        self._alone.discard(request.number)
        with self._store.requests.edit(request.number) as stored:
            stored.plan = stored.plan[1:]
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

    def _report(self, case: Case, activity: str, share: float) -> None:
        if (moment := self._context.fleet.now()) < self._next_progress:
            return
        self._next_progress = moment + _PROGRESS_PAUSE
        with self._store.database.transaction():
            for request in case.requests:
                with self._store.requests.edit(request.number) as stored:
                    wait = self._context.waits.get(request.number)
                    stored.activity, stored.progress = wait or activity, 0.0 if wait else share

    def _spent(self) -> Cost:
        fleet = self._context.fleet
        return Cost(fleet.now(), fleet.channel.bytes_moved, fleet.device_steps)
