"""Does the model still know the secret rows that only the removed device trained on?"""

from coordinator.removal.case import Case
from coordinator.state.records import Member, device_source
from edge_sdk.verification import canary_z
from protocol.canary import TRACE, Canary, bounds
from protocol.model import Model
from protocol.statement import CanaryTest, Check, Verdict

NAME = "canaries"


def traces(case: Case) -> list[tuple[Member, Canary, float]]:
    """For each device that trained, its strongest canary on the model before, and that z."""
    at_stake = case.sources & case.context.store.ledger.lineage
    found = []
    for member in case.members:
        trained = [
            c for c in member.canaries if device_source(member.pseudonym, c.version) in at_stake
        ]
        scores = [(canary_z(case.before, c, case.before.classes.live), c) for c in trained]
        if scores:
            z, canary = max(scores, key=lambda score: score[0])
            found.append((member, canary, z))
    return found


def can_conclude(case: Case) -> bool:
    found = traces(case)
    return len(found) == len(case.members) and all(z >= TRACE for _, _, z in found)


def run_tests(case: Case, after: Model, together: int) -> list[CanaryTest]:
    live, tests = after.classes.live, []
    for member, canary, before in traces(case):
        figures = (
            before,
            canary_z(after, canary, live),
            *bounds(before, together),
            max(member.peak_z, before),
        )
        tests.append(CanaryTest(member.pseudonym, canary, live, *(round(z, 3) for z in figures)))
    return tests


def canary_check(tests: list[CanaryTest]) -> Check:
    if not tests:
        return Check(NAME, "inconclusive", "No canary of this data is left to test.")
    failed = [test for test in tests if not test.lowest <= test.after <= test.highest]
    faint = [test for test in tests if test.before < TRACE]
    test = max(failed or faint or tests, key=lambda test: abs(test.after))
    verdict: Verdict = "failed" if failed else "inconclusive" if faint else "passed"
    reading = {
        "failed": f"outside {test.lowest:.1f} to {test.highest:.1f}",
        "inconclusive": f"but under {TRACE:g} before shows no trace to remove",
        "passed": "as for a model that never saw them",
    }[verdict]
    summary = f"z went from {test.before:.1f} to {test.after:.1f}, {reading}."
    return Check(NAME, verdict, summary, {"z_before": test.before, "z_after": test.after})
