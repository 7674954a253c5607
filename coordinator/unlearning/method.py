"""What an unlearning method is given, what it hands back, and how it is described."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from coordinator.audit.decision import Policy
from coordinator.models.family import Books
from coordinator.store.ledger import HOUSE, Draft
from coordinator.store.records import Request
from coordinator.training.environment import Environment, NoQuorum, Participant
from protocol.receipts.statement import Check, Settings, Steering

Occasion = Literal["operator", "withdrawal", "class", "own"]  # the first two are about devices


@dataclass(frozen=True)
class Job:
    """One request, or several about devices that are served together."""

    requests: list[Request]
    devices: list[Participant]  # those that they name, each once
    label: int | None  # of the class, if one is to go
    is_trial: bool = False

    @property
    def sources(self) -> set[str]:
        return {source for request in self.requests for source in request.sources}

    @property
    def cannot_wait(self) -> bool:
        """A poisoned or restored model must go, even if only the base can replace it."""
        # A repeat is made with no device there. Its later stages are like any other.
        urgent = (r.asked.compromised or (r.repeats and not r.previous) for r in self.requests)
        return self.is_trial or any(urgent)


@dataclass
class Candidate:
    draft: Draft
    settings: Settings = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    diagnostics: dict[str, float] = field(default_factory=dict)
    needs_training: bool = False  # so a run follows once devices are online
    to_pause: list[str] = field(default_factory=list)  # devices whose rows would harm any later run
    # By request number: the checks that only the method could make, and how it went about it.
    evidence: dict[int, list[Check]] = field(default_factory=dict)
    steering: dict[int, Steering] = field(default_factory=dict)


@dataclass(frozen=True)
class Method:
    name: str
    description: str  # for the report, in plain words
    policy: Policy
    run: Callable[[Job, Environment], Candidate]  # raises `RescindError` to give up
    obstacle: Callable[[Job, Environment], str | None] = lambda job, env: None  # to starting
    default_for: tuple[Occasion, ...] = ()  # on any other, it runs only when it is named
    books: Books = "updates"  # what it takes out of the ledger
    needs_device: bool = False  # so not a compromised one
    needs_withdrawal: bool = False


def absence(job: Job, env: Environment) -> str | None:
    """Why the job's devices cannot help with their own removal."""
    if not all(device.is_reachable for device in job.devices):
        return "the device is revoked or removed"
    if len(job.devices) < sum(len(r.subjects) for r in job.requests if r.asked.of_devices):
        return "the device has several requests, which one subtraction serves"
    return None if env.roll_call([d.name for d in job.devices]) else "the device is offline"


def call_fleet(job: Job, env: Environment) -> bool:
    """Whether a quorum is online. Without one the job waits, unless it has to go on regardless."""
    quorate = env.call_quorum()
    if not (quorate or job.cannot_wait) and env.awaits_quorum():
        raise NoQuorum("too few devices are online")
    return quorate


def note_left_out(env: Environment, draft: Draft, devices: list[Participant]) -> None:
    """Those that stay, but lose their part while they are away, get a run when they return."""
    staying = (device.name for device in devices if env.is_staying(device.name))
    draft.left_out |= {name for name in staying if not env.is_online(name)}


def close_entries(job: Job, env: Environment, candidate: Candidate) -> None:
    """Book the entries of devices that leave for good to the house."""
    leaving = {name for r in job.requests if r.asked.scope == "device" for name in r.subjects}
    for device in (device for device in job.devices if device.name in leaving):
        candidate.draft.post(HOUSE, env.ledger.take_out(candidate.draft, device.pseudonym))
    if leaving:
        candidate.notes.append(
            "What is left of a departed device's ledger entry stays in the model, booked to "
            "the house, until the next retraining."
        )
