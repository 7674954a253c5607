"""Judge a candidate on the exact bytes that would be deployed."""

from dataclasses import dataclass
from functools import cached_property

import msgspec

from coordinator.audit import canaries, suppression, utility
from coordinator.learning import releasing
from coordinator.learning.metrics import Answers
from coordinator.removal.case import Candidate, Case, Method
from coordinator.state.records import Request
from protocol.statement import CanaryTest, Check

PROVENANCE = "provenance"


@dataclass(frozen=True)
class Audit:
    checks: list[Check]
    canaries: list[CanaryTest]
    refusal: str  # empty if the candidate may be deployed
    forgetting_shown: bool
    notes: list[str]


class Trial:
    def __init__(self, case: Case, method: Method, candidate: Candidate) -> None:
        self.case, self.method, self.candidate = case, method, candidate
        self.after = releasing.successor(case.context.store, candidate.draft, case.classes_after)

    def audit(self, request: Request) -> Audit:
        case, required = self.case.only(request), self.method.required[request.demand.scope]
        found, tests = [*self.candidate.evidence.get(request.number, []), self._utility], []
        if PROVENANCE in required:
            found.insert(0, self._provenance(case))
        if case.forget_class is not None:
            found.append(suppression.suppression_check(case, self.after))
        elif canaries.NAME in required or self._canaries_tell(case):
            tests = canaries.run_tests(case, self.after, together=len(self.case.members))
            found.append(canaries.canary_check(tests))
        if self.method.fuse:
            found.append(self.method.fuse(found))
        missing = [name for name in required if name not in {check.name for check in found}]
        found += [Check(name, "not measured", "The method gave no evidence.") for name in missing]
        checks = [msgspec.structs.replace(c, required=c.name in required) for c in found]

        unmet = [check for check in checks if check.required and check.verdict != "passed"]
        remembered = [c for c in checks if c.name == canaries.NAME and c.verdict == "failed"]
        blocking = [check for check in unmet if not self._excused(check, request)]
        if request.strict and self.method.strength == "suppressed":
            blocking += remembered
        refusal = " ".join(f"{c.name} {c.verdict}: {c.summary}" for c in blocking)
        notes = ["Forgetting was not shown: the data had left too faint a trace to test."] * bool(
            unmet
        )
        return Audit(checks, tests, refusal, not unmet and not remembered, notes)

    def _canaries_tell(self, case: Case) -> bool:
        """While a device keeps its other rows in the model, its canaries rightly stay too."""
        whole = self.method.strength == "exact" or case.requests[0].demand.scope == "device"
        return whole and not case.context.store.config.exact and bool(canaries.traces(case))

    def _excused(self, check: Check, request: Request) -> bool:
        no_trace = check.name == canaries.NAME and check.verdict == "inconclusive"
        return no_trace and self.method.accepts_no_trace and not request.strict

    def _provenance(self, case: Case) -> Check:
        lineage = self.candidate.draft.lineage
        figures = {"sources": float(len(lineage))}
        if lineage & case.sources:
            return Check(PROVENANCE, "failed", "The removed data has shaped this model.", figures)
        return Check(PROVENANCE, "passed", "No input depended on the removed data.", figures)

    @cached_property
    def _utility(self) -> Check:
        context = self.case.context
        store, base = context.store, context.store.ledger.draft_from(context.store.ledger.base)
        classes = self.after.classes.masking(store.excluded_classes())
        return utility.utility_check(
            releasing.validation_answers(store, self.case.before, classes),
            releasing.validation_answers(store, self.after, classes),
            Answers.of(
                context.engine, base.weights, context.validation_rows(base.encoder), classes
            ),
        )


def foreseen_refusal(case: Case, method: Method) -> str | None:
    """Why a required check could not be conclusive, whatever the method did."""
    (request,) = case.requests
    required, encoder = method.required[request.demand.scope], case.before.encoder
    if (
        utility.NAME in required
        and len(utility.supported_classes(case.context.validation_rows(encoder).labels)) < 2
    ):
        return "the coordinator has too few validation rows to judge utility"
    if suppression.NAME in required and not len(suppression.forget_rows(case, encoder)):
        return "the coordinator has no validation row of the class"
    needs_trace = request.strict or not method.accepts_no_trace
    if canaries.NAME in required and needs_trace and not canaries.can_conclude(case):
        return "the canaries left too faint a trace to show forgetting"
    return None
