"""A removal in a few words, the same wherever it is shown."""

from protocol.statement import Strength


def sum_up(strength: Strength, forgetting_shown: bool) -> str:
    """Only a receipt of release 0.1.0 can be both suppressed and shown."""
    verdict = "forgetting shown" if forgetting_shown else "forgetting not shown"
    return f"suppressed, {verdict}" if strength == "suppressed" else verdict
