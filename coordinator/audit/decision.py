"""Judge a candidate on the exact bytes that would be deployed.

Forgetting is shown only by evidence that no method saw, and that would have failed had nothing
been done. Whatever else is checked can refuse a candidate, but cannot vouch for it.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from msgspec.structs import replace

from coordinator.audit import canaries, class_accuracy, utility
from coordinator.audit.evidence import Claim, Evidence
from protocol.model.manifest import Model
from protocol.receipts.statement import CanaryTest, Check, Scope, Strength

PROVENANCE = "provenance"
_PROOFS = (PROVENANCE, canaries.NAME)


@dataclass(frozen=True)
class Policy:
    """What a method's result is called, and what it must pass."""

    strength: Strength
    required: Mapping[Scope, tuple[str, ...]]  # the scopes that it serves, and the checks for each
    accepts_no_trace: bool = False  # it may deploy although the canaries were inconclusive
    fuse: Callable[[list[Check]], Check] | None = None  # one more check, drawn from the others

    def can_show(self, scope: Scope) -> bool:
        return self.strength != "suppressed" and any(n in _PROOFS for n in self.required[scope])


@dataclass(frozen=True)
class Decision:
    checks: list[Check]
    canaries: list[CanaryTest]
    refusal: str  # empty if the candidate may be deployed
    forgetting_shown: bool
    notes: list[str]


def audit(before: Model, after: Model, evidence: Evidence, policy: Policy) -> dict[int, Decision]:
    """A decision for each of the evidence's claims."""
    classes = after.classes.masking(evidence.excluded)
    cost = utility.utility_check(
        evidence.predictions(before, classes),
        evidence.predictions(after, classes),
        evidence.base_predictions(before, classes),
    )
    leavers = len({each.device for claim in evidence.claims.values() for each in claim.planted})

    def decide(claim: Claim) -> Decision:
        required, found, tests = policy.required[claim.scope], [*claim.reported, cost], []
        if PROVENANCE in required:
            found.insert(0, _provenance(claim, evidence.lineage))
        if claim.label is not None:
            found.append(class_accuracy.class_accuracy_check(before, after, claim.label, evidence))
        elif canaries.NAME in required or _canaries_tell(claim, policy):
            tests = canaries.run_tests(before, after, claim.planted, together=leavers)
            found.append(canaries.canary_check(tests, devices=len(claim.planted)))
        if policy.fuse:
            found.append(policy.fuse(found))
        missing = [name for name in required if name not in {check.name for check in found}]
        found += [Check(name, "not measured", "The method gave no evidence.") for name in missing]
        checks = [replace(check, required=check.name in required) for check in found]
        return _decision(checks, tests, claim, policy)

    return {number: decide(claim) for number, claim in evidence.claims.items()}


def foreseen_refusal(before: Model, claim: Claim, evidence: Evidence, policy: Policy) -> str | None:
    """Why the audit would refuse whatever the method did, so that it need not run."""
    required = policy.required[claim.scope]
    if claim.strict and not policy.can_show(claim.scope):
        return "the request is strict, and this method cannot show forgetting"
    if utility.NAME in required and not utility.can_judge(evidence.validation, evidence.excluded):
        return "the coordinator has too few validation rows to judge utility"
    if class_accuracy.NAME in required and claim.label is not None:
        return class_accuracy.why_inconclusive(before, claim.label, evidence)
    needs_trace = claim.strict or not policy.accepts_no_trace
    if canaries.NAME in required and needs_trace and not canaries.can_conclude(before, claim):
        return "the canaries left too faint a trace to show forgetting"
    return None


def _decision(
    checks: list[Check], tests: list[CanaryTest], claim: Claim, policy: Policy
) -> Decision:
    refusals = [check for check in checks if _refuses(check, policy)]
    proofs = [check for check in checks if check.name in _PROOFS]
    doubts = [c for c in proofs if c.verdict == "failed" or (c.required and c.verdict != "passed")]
    shown = policy.can_show(claim.scope) and not doubts and not refusals
    if claim.strict and policy.strength != "exact":  # nothing stronger could follow an exact one
        refusals += [check for check in doubts if check not in refusals]
    refusal = " ".join(f"{check.name} {check.verdict}: {check.summary}" for check in refusals)
    if claim.strict and not refusal and not policy.can_show(claim.scope):
        refusal = "The request is strict, and this method cannot show forgetting."
    notes = [] if shown else [f"Forgetting was not shown: {_why_not(doubts, policy)}."]
    return Decision(checks, tests, refusal, shown, notes)


def _refuses(check: Check, policy: Policy) -> bool:
    """Too few rows to be sure of a removal's cost are no reason to keep the data."""
    may_be_unsure = (utility.NAME, *([canaries.NAME] if policy.accepts_no_trace else []))
    excused = check.verdict == "inconclusive" and check.name in may_be_unsure
    return check.required and check.verdict != "passed" and not excused


def _why_not(doubts: list[Check], policy: Policy) -> str:
    if policy.strength == "suppressed":
        return "the data is suppressed, not removed"
    if any(check.verdict == "failed" for check in doubts):
        return "the model's answers to the canaries are not those of one that never saw them"
    if doubts:
        return "the data had left too faint a trace to test"
    return "this method's checks rest on the rows that it worked against"


def _canaries_tell(claim: Claim, policy: Policy) -> bool:
    """While a device keeps its other rows in the model, its canaries rightly stay too."""
    whole = policy.strength == "exact" or claim.scope == "device"
    return whole and any(each.canaries for each in claim.planted)


def _provenance(claim: Claim, lineage: frozenset[str]) -> Check:
    figures = {"sources": float(len(lineage))}
    if lineage & claim.sources:
        return Check(PROVENANCE, "failed", "The removed data has shaped this model.", figures)
    return Check(PROVENANCE, "passed", "No input depended on the removed data.", figures)
