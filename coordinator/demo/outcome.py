"""What the demo has shown, and how it is printed."""

from msgspec import Struct

from coordinator.terminal import print_table
from edge_sdk.common.cli.shell import say
from protocol.receipts.statement import Strength


class Stage(Struct, frozen=True):
    """Percentages on the test rows."""

    name: str
    macro_f1: float
    false_alarms: float
    backdoor_success: float
    class_recall: float


class Proof(Struct, frozen=True):
    receipt: str
    subject: str
    method: str
    forgetting_shown: bool
    checks: list[str]
    strength: Strength
    result: str
    recomputed: bool  # from the gateways' signed counts


class Outcome(Struct, frozen=True):
    data: str
    folder: str
    report: str
    forgotten_class: str
    stages: list[Stage]
    proofs: list[Proof]
    findings: list[str]
    seconds: float


def describe(outcome: Outcome) -> None:
    say("")
    say(f"On the test rows of {outcome.data}:")
    print_table(
        (
            "Model",
            "Macro-F1",
            "False alarms",
            "Backdoor success",
            f"Recall of {outcome.forgotten_class}",
        ),
        (
            (
                s.name,
                f"{s.macro_f1:.1f}",
                *(f"{x:.1f}%" for x in (s.false_alarms, s.backdoor_success, s.class_recall)),
            )
            for s in outcome.stages
        ),
    )
    say("Macro-F1 averages the classes that a model still names.")
    for finding in outcome.findings:
        say(f"A finding: {finding}")
    for proof in outcome.proofs:
        say("")
        say(f"{proof.subject}, by {proof.method}: {proof.receipt} is authentic, {proof.result}")
        for check in proof.checks:
            say(f"  {check}")
        if proof.recomputed:
            say("  Its model was solved again from the gateways' signed counts, and is the same.")
    say("")
    say(f"Done in {outcome.seconds:.0f} s. Open {outcome.report} to see what happened.")
