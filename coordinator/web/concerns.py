"""What needs an operator's attention, for the report and the console's first page."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from coordinator.reports import FleetReport
from coordinator.wording import abridged
from protocol.transport.outages import advice

Topic = Literal["service", "requests", "sites", "held", "training", "warning"]


@dataclass(frozen=True)
class Concern:
    topic: Topic
    text: str
    is_grave: bool = False


def concerns(fleet: FleetReport, most_names: int = 20) -> list[Concern]:
    """The grave ones first."""
    found = [
        *_of_the_service(fleet),
        *_of_the_model(fleet),
        *(
            Concern(topic, f"{about}: {abridged(items, most_names)}.", is_grave)
            for topic, is_grave, about, items in _lists(fleet)
            if items
        ),
        *(Concern("warning", warning.text) for warning in fleet.warnings),
    ]
    return sorted(found, key=lambda concern: not concern.is_grave)


def _of_the_service(fleet: FleetReport) -> Iterator[Concern]:
    if not fleet.serving:
        text = "The coordinator is not running, so no device counts as online."
        yield Concern("service", text, is_grave=True)
    if fleet.outage:
        text = f"The broker is out of reach: {advice(fleet.outage)}."
        yield Concern("service", text, is_grave=True)
    if fleet.move:
        text = f"The fleet is moving to a new broker. Keep {fleet.move.old} running."
        yield Concern("service", text)


def _of_the_model(fleet: FleetReport) -> Iterator[Concern]:
    if held := fleet.held:
        yield Concern("held", f"The model of run {held.number} is held. {held.note}".strip())
    if (run := fleet.training) and run.state in ("failed", "rejected"):
        fate = "failed" if run.state == "failed" else "was rejected"
        yield Concern("training", f"Run {run.number} {fate}: {run.note}")
    for text in filter(None, (fleet.model_advice, fleet.retraining_advice)):
        yield Concern("training", text)


def _lists(fleet: FleetReport) -> list[tuple[Topic, bool, str, list[str]]]:
    due = [f"request {number} ({fleet.due[number]})" for number in fleet.due_soon]
    hindered = [f"{name} ({why})" for name, why in fleet.hindered.items()]
    return [
        ("requests", True, "Requests that are unmet", list(map(str, fleet.unmet_requests))),
        ("requests", True, "Due within a week, or overdue", due),
        ("sites", True, "Several agents claim the name", list(fleet.twins)),
        ("sites", True, "Silent for over an hour", list(fleet.late)),
        ("requests", False, "Requests that are still open", list(map(str, fleet.open_requests))),
        ("sites", False, "Yet to confirm the latest model or wipe", fleet.unconfirmed),
        ("sites", False, "Still at the old broker", list(fleet.move.waiting) if fleet.move else []),
        ("sites", False, "Yet to hear of the new key", fleet.key.waiting if fleet.key else []),
        ("sites", False, "Not training", hindered),
        ("sites", False, "Paused", fleet.paused),
        ("sites", True, "Offline for an old agent (upgrade it)", fleet.old_agents),
        ("training", False, "With rows that the model has not learned from", fleet.not_in_model),
    ]
