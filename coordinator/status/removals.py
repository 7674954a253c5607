"""Plain words for what receipts and reports say in Rescind's terms."""

from collections import Counter
from collections.abc import Iterable

from coordinator.status.reports import RequestReport
from coordinator.unlearning import registry
from coordinator.wording import abridged
from edge_sdk.common import certificate
from protocol.receipts.statement import Removal, sum_up

QUESTIONS = {
    "canaries": "Has the model forgotten the secret test rows that only this device trained on?",
    "utility": "Does the model still detect as well as before, on the coordinator's rows?",
    "sites": "Does it still do as well at every site that could judge it?",
    "kept attacks": "Does it still catch the attacks that the operator keeps as checks?",
    "provenance": "Was the model built from nothing that the removed data had touched?",
    "forget accuracy": "Has the model stopped naming the class?",
    "forget loss": "Do the withdrawn rows now fit the model no better than unseen ones?",
    "membership": "Is an attacker unable to tell that these rows were trained on?",
    "trajectory": "Did the device keep to the protocol while it helped with its removal?",
    "belief": "Do the checks, taken together, point to forgetting?",
}
ANSWERS = {"passed": "Yes", "failed": "No", "inconclusive": "Unclear"}
AWAY = (
    "A site that cannot search now keeps its part in the model until it has, or until the "
    "deadline. The request stays open till then."
)
METHODS = {name: method.description for name, method in registry.METHODS.items()}
_FIGURES = {
    "macro_f1": ("Macro-F1", ""),
    "detected": ("Attacks detected", "%"),
    "false_alarms": ("False alarms", "%"),
}


def plainly(removal: Removal) -> list[str]:
    """In the words of its certificate."""
    return [" ".join(certificate.deleted(removal)), " ".join(certificate.in_the_model(removal))]


def results(removals: list[Removal]) -> str:
    counts = Counter(map(sum_up, removals))
    return "; ".join(f"{words} for {count}" for words, count in sorted(counts.items()))


def utility_figures(removal: Removal) -> list[tuple[str, float, float, str]]:
    """Name, before, after and unit of each figure from the coordinator's rows and the sites'."""
    stated = {check.name: check.figures for check in removal.checks}
    return [
        (name + where, figures[f"{key}_before"], figures[f"{key}_after"], unit)
        for check, where in (("utility", ""), ("sites", " at the sites"))
        for key, (name, unit) in _FIGURES.items()
        if f"{key}_before" in (figures := stated.get(check, {}))
    ]


def shift(percents: Iterable[float | None], digits: int = 1) -> str:
    """One figure, or how it goes from one model to the next if it changes."""
    shown = (f"{value:.{digits}f}%" for value in percents if value is not None)
    return " → ".join(dict.fromkeys(shown)) or "-"


def title(request: RequestReport) -> str:
    names = abridged(request.subjects, 5)
    if request.flows:
        return f"Flows {request.flows}"
    return {
        "device": f"Devices {names}" if len(request.subjects) > 1 else f"Device {names}",
        "rows": f"Some rows of {names}",
        "class": f"The class {names}",
        "own": f"{names} of the coordinator's own",
    }[request.scope]


def consequences(request: RequestReport, will: str = "will") -> list[str]:
    """Of a removal, from its dry run."""
    names, methods = ", ".join(request.subjects), ", then ".join(request.plan)
    if request.scope == "class":
        return [
            f"The class {names} {will} leave the model ({methods}).",
            f"The coordinator {will} delete its own rows of that class, and order the devices to "
            "wipe theirs.",
        ]
    if request.scope == "own":
        return [
            f"{names} of the coordinator's own {will} be deleted and leave the model ({methods})."
        ]
    sentences = [f"{names} {will} leave the model and the fleet ({methods})."]
    if ordered := [name for name in request.subjects if name not in request.revoked]:
        sentences.append(f"{', '.join(ordered)} {will} be ordered to wipe rows and model.")
    if request.revoked:
        sentences.append(
            f"No order to wipe {will} reach a revoked device, so rows and model {will} stay on "
            f"{', '.join(request.revoked)} until you erase them."
        )
    return sentences


def terms(request: RequestReport) -> list[str]:
    """What else a dry run has shown, to be read before going on."""
    facts = {
        "Rows at stake": f"{request.rows:,}" if request.rows else "",
        "Not online": abridged(request.away),
        "Reference": request.reference,
        "Due": str(request.due or ""),
    }
    return [*(f"{name}: {fact}." for name, fact in facts.items() if fact), *request.warnings]


def size(count: int) -> str:
    for unit, least in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= least:
            return f"{count / least:.1f} {unit}"
    return f"{count} bytes"
