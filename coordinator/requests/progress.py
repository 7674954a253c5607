"""Keep the stored state of requests in step with the work on them."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from coordinator.fleet.dispatcher import Timeout
from coordinator.requests import scheduler
from coordinator.store.folder import Store
from coordinator.store.records import Request, Stage
from coordinator.training.environment import Environment
from coordinator.unlearning.discard import DISCARD
from protocol.receipts.statement import Attempt

_PROGRESS_PAUSE = 0.5

log = logging.getLogger("rescind.requests")


class Overtaken(Exception):
    """The operator has asked for something that the attempt in hand cannot honour."""


class Tracker:
    def __init__(self, store: Store, clock: Callable[[], float]) -> None:
        self.alone: set[int] = set()  # requests that failed as part of a batch
        self._store, self._clock, self._next_progress = store, clock, 0.0

    def move(self, requests: list[Request], stage: Stage, activity: str = "") -> None:
        with self._store.database.transaction():
            for request in requests:
                with self._store.requests.edit(request.number) as stored:
                    stored.move(stage, activity)

    def make_ready(self, request: Request) -> Request:
        """Schedule it, or give it up if no method is left."""
        if request.stage == "scheduled":
            return request
        if request.plan:
            self.move([request], "scheduled")
        else:
            last, facts = request.attempts[-1], {"request": request.number}
            log.error("request %d is unmet: %s", request.number, last.refusal, extra=facts)
            self.move([request], "failed", f"{last.method}: {last.refusal}")
        return self._store.requests[request.number]

    def explain_wait(self, waiting: list[Request], batch: list[Request]) -> None:
        reason = f"it waits for request {batch[0].number}"
        self.move(
            [r for r in waiting if r not in batch and r.activity != reason], "scheduled", reason
        )

    def skip(self, requests: list[Request], reason: str) -> None:
        for request in requests:
            self._escalate(request, Attempt(request.plan[0], f"skipped, because {reason}"))

    def refuse(self, requests: list[Request], attempts: dict[int, Attempt]) -> None:
        if len(scheduler.groups(requests)) > 1:
            self.alone.update(attempts)
            return self.start_again(requests, "the merged attempt failed, so it goes alone")
        self._store.ledger.discard_draft()
        for request in requests:
            self._escalate(request, attempts[request.number])

    def start_again(self, requests: list[Request], reason: str) -> None:
        self._store.ledger.discard_draft()
        self.move(requests, "scheduled", reason)

    def await_quorum(self, requests: list[Request]) -> None:
        """The rounds of a retraining so far stay saved."""
        self.move(requests, "awaiting", "it waits until enough devices are online")

    @contextmanager
    def watching(
        self, requests: list[Request], method: str, env: Environment
    ) -> Iterator[Callable[[], None]]:
        """Show a method's progress. What it yields raises `Overtaken`, as progress itself may."""
        terms = self._terms(requests)

        def check_terms() -> None:
            if self._terms([self._store.requests[r.number] for r in requests]) != terms:
                raise Overtaken

        def report(activity: str, share: float) -> None:
            if (moment := self._clock()) >= self._next_progress:
                self._next_progress = moment + _PROGRESS_PAUSE
                self._show(requests, f"{method}: {activity}", share, env.waits)
                check_terms()

        env.on_progress, env.timeout = report, Timeout(partial(self._others_wait, requests[0]))
        try:
            yield check_terms
        finally:
            env.on_progress, env.waits = lambda activity, share: None, {}

    def _terms(self, requests: list[Request]) -> object:
        """What was asked, and who is distrusted: nothing that they taught since may be released."""
        distrusted = [r.number for r in self._store.requests.unfinished() if r.asked.compromised]
        return [(request.plan, request.strict) for request in requests], distrusted

    def _others_wait(self, request: Request, awaited: set[str]) -> bool:
        own = awaited if request.asked.of_devices else set(request.subjects)
        others = (r for r in self._store.waiting_requests() if not own.issuperset(r.subjects))
        return any(others) or bool(self._store.runs.unfinished())

    def _show(
        self, requests: list[Request], activity: str, share: float, waits: dict[int, str]
    ) -> None:
        with self._store.database.transaction():
            for request in requests:
                with self._store.requests.edit(request.number) as stored:
                    wait = waits.get(request.number)
                    stored.activity, stored.progress = wait or activity, 0.0 if wait else share

    def _escalate(self, request: Request, attempt: Attempt) -> None:
        self.alone.discard(request.number)
        with self._store.requests.edit(request.number) as stored:
            stored.plan = [name for name in stored.plan if name != attempt.method]
            # That the data did train the model is the normal case, and no news.
            if attempt.method != DISCARD.name:
                stored.attempts.append(attempt)
                facts = {"request": request.number, "method": attempt.method}
                log.warning("request %d, %s: %s", *facts.values(), attempt.refusal, extra=facts)
            stored.move("escalated", attempt.refusal)
