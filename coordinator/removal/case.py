"""What an unlearning method is given, what it hands back, and how it is described."""

from collections.abc import Callable
from dataclasses import dataclass, field

from coordinator.audit.decision import Policy
from coordinator.learning.context import Context
from coordinator.state.ledger import HOUSE, Draft
from coordinator.state.records import Member, Request
from protocol.model import Classes, Model
from protocol.statement import Check, Settings, Steering


@dataclass(frozen=True)
class Case:
    """One request, or several about devices that are served together."""

    context: Context
    requests: list[Request]

    @property
    def before(self) -> Model:
        return self.context.store.model

    @property
    def members(self) -> list[Member]:
        names = (n for r in self.requests if r.demand.of_devices for n in r.subjects)
        return [self.context.store.members[name] for name in dict.fromkeys(names)]

    @property
    def forget_class(self) -> int | None:
        request = self.requests[0]
        is_class = request.demand.scope == "class"
        return self.before.classes.names.index(request.subjects[0]) if is_class else None

    @property
    def classes_after(self) -> Classes:
        return self.before.classes.masking([] if self.forget_class is None else [self.forget_class])

    @property
    def sources(self) -> set[str]:
        return {source for request in self.requests for source in request.sources}

    @property
    def cannot_wait(self) -> bool:
        """A poisoned or restored model must go, even if only the base can replace it."""
        return any(request.demand.compromised or request.repeats for request in self.requests)

    def only(self, request: Request) -> "Case":
        return Case(self.context, [request])

    def absence(self) -> str | None:
        """Why the devices named cannot help with their own removal."""
        fleet, names = self.context.fleet, [member.name for member in self.members]
        if any(member.revoked or member.state == "removed" for member in self.members):
            return "the device is revoked or removed"
        if len(names) < sum(len(r.subjects) for r in self.requests if r.demand.of_devices):
            return "the device has several requests, which one subtraction serves"
        fleet.roll_call(names)
        return None if fleet.roster.current.issuperset(names) else "the device is offline"

    def close_entries(self, candidate: "Candidate") -> None:
        """Book the entries of devices that leave for good to the house."""
        draft, ledger = candidate.draft, self.context.store.ledger
        gone = Case(self.context, [r for r in self.requests if r.demand.scope == "device"]).members
        for member in gone:
            draft.post(HOUSE, ledger.take_out(draft, member.pseudonym))
        if gone:
            candidate.notes.append(
                "What is left of a departed device's ledger entry stays in the model, booked to "
                "the house, until the next retraining."
            )


@dataclass
class Candidate:
    draft: Draft
    settings: Settings = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    diagnostics: dict[str, float] = field(default_factory=dict)
    # By request number: the checks that only the method could make, and how it went about it.
    evidence: dict[int, list[Check]] = field(default_factory=dict)
    steering: dict[int, Steering] = field(default_factory=dict)


@dataclass(frozen=True)
class Method:
    name: str
    policy: Policy
    run: Callable[[Case], Candidate]  # raises `RescindError` to give up
    obstacle: Callable[[Case], str | None] = lambda case: None  # why it cannot start
