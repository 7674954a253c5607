"""Does the model still know the secret rows that only the removed device trained on?"""

from coordinator.audit.evidence import Claim, Planted
from edge_sdk.common.verification import canary_z
from protocol.model.canary import TRACE, Canary, bounds
from protocol.model.manifest import Model
from protocol.receipts.statement import CanaryTest, Check, Verdict

NAME = "canaries"


def can_conclude(before: Model, claim: Claim) -> bool:
    return bool(claim.planted) and all(
        each.canaries and _strongest(before, each)[1] >= TRACE for each in claim.planted
    )


def run_tests(
    before: Model, after: Model, planted: list[Planted], together: int
) -> list[CanaryTest]:
    live, tests = after.classes.live, []
    for each in (each for each in planted if each.canaries):
        canary, z = _strongest(before, each)
        figures = z, canary_z(after, canary, live), *bounds(z, together), max(each.peak_z, z)
        was, now, lowest, highest, peak = (round(x, 3) for x in figures)
        tests.append(CanaryTest(each.device, canary, live, was, now, lowest, highest, peak))
    return tests


def canary_check(tests: list[CanaryTest], devices: int) -> Check:
    """One device's canaries say nothing of another's data, so each of `devices` needs a test."""
    failed = [test for test in tests if not test.lowest <= test.after <= test.highest]
    if not failed and len(tests) < max(devices, 1):
        return Check(NAME, "inconclusive", "No canary of this data is left to test.")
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


def _strongest(model: Model, planted: Planted) -> tuple[Canary, float]:
    scores = ((canary, canary_z(model, canary, model.classes.live)) for canary in planted.canaries)
    return max(scores, key=lambda score: score[1])
