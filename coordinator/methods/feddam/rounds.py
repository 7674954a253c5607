"""One run of FedDAM: a few rounds on the auxiliary head, at one overwrite strength."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import msgspec
import numpy as np

from coordinator.comms.dispatch import Patience
from coordinator.learning import aggregation
from coordinator.methods.feddam.profiles import Profile
from coordinator.removal.case import Case
from coordinator.state.ledger import Draft
from coordinator.state.records import Member
from edge_sdk.aux_head import BATCH
from protocol.arrays import Floats
from protocol.errors import RescindError
from protocol.parsing import unpack
from protocol.steps import Alignment, Overwrite, Overwritten, Target
from protocol.tensors import Tensor

_CLIP = 100.0  # the length of an update to the auxiliary head
_REPLY = msgspec.msgpack.Decoder(Overwritten)


@dataclass
class Run:
    """The head is booked straight into the draft's main one, so that it cannot be dropped."""

    case: Case
    profile: Profile
    strength: float
    draft: Draft
    head: Floats
    alignments: list[Alignment] = field(default_factory=list)

    @classmethod
    def start(cls, case: Case, profile: Profile, strength: float) -> "Run":
        size = case.context.classes * (case.before.graphs.features + 1)
        return cls(case, profile, strength, case.context.store.ledger.draft(), np.zeros(size, "f4"))

    def play_round(self, members: list[Member], seed: int) -> None:
        case, profile, draft = self.case, self.profile, self.draft
        rows, leavers = self._rows(members), targets(case)
        head = Tensor.encode(self.head if self.head.any() else self.head[:0], profile.codec)
        steps = {
            name: Overwrite(
                head, leavers.get(name, Target(label=case.forget_class)), self.strength,
                self._steps(count), profile.learning_rate, profile.blend, profile.momenta,
                profile.proximal, profile.calibrated,
            )
            for name, count in rows.items()
        }  # fmt: skip
        # Giving a class up means a retraining, so each of its rounds starts with full patience.
        patience = case.context.patience if leavers else Patience(case.context.patience.others_wait)
        answers = case.context.fleet.ask(steps, self._parse, seed, patience).answers
        # A request may have arrived during the round, and from then on its data must not count.
        unchanged = {member.source for member in case.context.active()}
        answered = [
            m for m in members if m.name in answers and (m.source in unchanged or m.name in leavers)
        ]
        if not answered or not leavers.keys() <= answers.keys():
            raise RescindError("the devices that hold the data dropped out")
        shares = weigh(
            profile, [rows[m.name] for m in answered], [steps[m.name].steps for m in answered]
        )
        for member, share in zip(answered, shares, strict=True):
            update, alignment = answers[member.name]
            delta = share * aggregation.clipped(update.delta.decode(len(self.head)), _CLIP)
            self.head += delta
            padding = len(draft.total) - len(delta)
            draft.book(
                member.pseudonym, np.pad(profile.blend * delta, (padding, 0)), [member.source]
            )
            self.alignments += [alignment] if alignment else []
        digests = {member.pseudonym: answers[member.name][0].digest for member in answered}
        draft.commitments.append(aggregation.round_commitment(draft.commitments, digests))

    def conflict(self) -> dict[str, float]:
        """Over the devices that held both kinds of row; a leaving device holds only one."""
        if not self.alignments:
            return {}
        means = np.mean([msgspec.structs.astuple(each) for each in self.alignments], axis=0)
        return dict(zip(Alignment.__struct_fields__, means.round(4).tolist(), strict=True))

    def _parse(self, reply: bytes) -> tuple[aggregation.Contribution, Alignment | None]:
        answer = unpack(reply, _REPLY)
        update = aggregation.Contribution.checked(answer.delta, len(self.head), reply)
        return update, answer.alignment

    def _rows(self, members: list[Member]) -> dict[str, int]:
        """Withdrawn rows are in no count, so a leaver weighs at least as much as the average."""
        context, leavers = self.case.context, targets(self.case)
        others = [i for i in context.store.excluded_classes() if i != self.case.forget_class]
        rows = {
            m.name: int(aggregation.counts_of(m, context.classes, others).sum()) for m in members
        }
        average = sum(rows.values()) // len(rows)
        return {name: max(1, count, average * (name in leavers)) for name, count in rows.items()}

    def _steps(self, rows: int) -> int:
        epochs, steps = self.profile.most_epochs, self.profile.local_steps
        return steps if epochs is None else min(steps, math.ceil(epochs * rows / BATCH))


def weigh(profile: Profile, rows: Sequence[int], steps: Sequence[int]) -> list[float]:
    """Each device's share. FedNova takes out the advantage of having taken more steps."""
    shares = np.array(
        aggregation.shares(rows) if profile.calibrated else np.divide(rows, sum(rows))
    )
    if profile.aggregation == "fednova":
        shares *= (shares @ steps) / np.array(steps)
    return [float(share) for share in shares]


def targets(case: Case) -> dict[str, Target]:
    """What each device that a request names is to forget."""
    return {
        name: Target(withdrawal=request.withdrawal)
        for request in case.requests
        if request.demand.of_devices
        for name in request.subjects
    }


def select(case: Case, profile: Profile) -> list[Member]:
    """A random share of the devices, always with the data to forget among them."""
    context, present = case.context, case.context.present()
    shuffled = [present[index] for index in context.random.permutation(len(present))]
    first = case.members or [m for m in shuffled if _holds(m, case.forget_class)][:1]
    if not first:
        raise RescindError("no device that holds the class is online")
    size = min(math.ceil(profile.participation * len(present)), context.recipe.devices_per_round)
    names = {member.name for member in first}
    others = [member for member in shuffled if member.name not in names]
    return first + others[: max(size - len(first), bool(case.members))]


def _holds(member: Member, index: int | None) -> bool:
    return index is not None and index < len(member.counts) and member.counts[index] > 0
