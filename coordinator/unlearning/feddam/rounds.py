"""One run of FedDAM: a few rounds on the auxiliary head, at one overwrite strength."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import msgspec
import numpy as np

from coordinator.fleet.dispatcher import Timeout
from coordinator.store.ledger import Draft
from coordinator.training import aggregation
from coordinator.training.environment import Environment, Participant
from coordinator.unlearning.feddam.profiles import Profile
from coordinator.unlearning.method import Job
from edge_sdk.common.learning.aux_head import BATCH
from protocol.arrays import Floats
from protocol.errors import Unavailable
from protocol.model.tensors import Tensor
from protocol.parsing import unpack
from protocol.wire.steps import Alignment, Overwrite, Overwritten, Target

_CLIP = 100.0  # the length of an update to the auxiliary head
_REPLY = msgspec.msgpack.Decoder(Overwritten)


@dataclass
class Run:
    """The head is booked straight into the draft's main one, so that it cannot be dropped."""

    job: Job
    env: Environment
    profile: Profile
    strength: float
    draft: Draft
    head: Floats
    alignments: list[Alignment] = field(default_factory=list)

    @classmethod
    def start(cls, job: Job, env: Environment, profile: Profile, strength: float) -> "Run":
        size = env.classes * (env.model.graphs.features + 1)
        return cls(job, env, profile, strength, env.ledger.draft(), np.zeros(size, "f4"))

    def play_round(self, devices: list[Participant], seed: int) -> None:
        job, env, profile, draft = self.job, self.env, self.profile, self.draft
        rows, leavers = self._rows(devices), targets(job)
        head = Tensor.encode(self.head if self.head.any() else self.head[:0], profile.codec)
        steps = {
            name: Overwrite(
                head, leavers.get(name, Target(label=job.label)), self.strength,
                self._steps(count), profile.learning_rate, profile.blend, profile.momenta,
                profile.proximal, profile.own_targets,
            )
            for name, count in rows.items()
        }  # fmt: skip
        # Giving a class up means a retraining, so each of its rounds starts with full patience.
        timeout = env.timeout if leavers else Timeout(env.timeout.others_wait)
        replies = env.ask(steps, self._parse, seed, timeout)
        # A request may have arrived during the round, and from then on its data must not count.
        unchanged = {device.source for device in env.active()}
        answered = [
            d for d in devices if d.name in replies and (d.source in unchanged or d.name in leavers)
        ]
        if not answered or not leavers.keys() <= replies.keys():
            raise Unavailable("the devices that hold the data dropped out")
        shares = weigh(
            profile, [rows[d.name] for d in answered], [steps[d.name].steps for d in answered]
        )
        for device, share in zip(answered, shares, strict=True):
            update, alignment = replies[device.name]
            delta = share * aggregation.clipped(update.delta, _CLIP)
            self.head += delta
            padding = len(draft.total) - len(delta)
            draft.book(
                device.pseudonym, np.pad(profile.blend * delta, (padding, 0)), [device.source]
            )
            self.alignments += [alignment] if alignment else []
        digests = {device.pseudonym: replies[device.name][0].digest for device in answered}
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

    def _rows(self, devices: list[Participant]) -> dict[str, int]:
        """Withdrawn rows are in no count, so a leaver weighs at least as much as the average."""
        env, leavers = self.env, targets(self.job)
        others = [i for i in env.excluded_classes() if i != self.job.label]
        rows = {d.name: int(d.counts(env.classes, others).sum()) for d in devices}
        average = sum(rows.values()) // len(rows)
        return {
            name: max(1, count, average if name in leavers else 0) for name, count in rows.items()
        }

    def _steps(self, rows: int) -> int:
        epochs, steps = self.profile.most_epochs, self.profile.local_steps
        return steps if epochs is None else min(steps, math.ceil(epochs * rows / BATCH))


def weigh(profile: Profile, rows: Sequence[int], steps: Sequence[int]) -> list[float]:
    """Each device's share. FedNova takes out the advantage of having taken more steps."""
    shares = np.array(
        aggregation.shares(rows) if profile.root_weights else np.divide(rows, sum(rows))
    )
    if profile.aggregation == "fednova":
        shares *= (shares @ steps) / np.array(steps)
    return [float(share) for share in shares]


def targets(job: Job) -> dict[str, Target]:
    """What each device that a request names is to forget."""
    return {
        name: Target(withdrawal=request.withdrawal)
        for request in job.requests
        if request.asked.of_devices
        for name in request.subjects
    }


def select(job: Job, env: Environment, profile: Profile) -> list[Participant]:
    """A random share of the devices, always with the data to forget among them."""
    present = env.present()
    shuffled = [present[index] for index in env.random.permutation(len(present))]
    first = job.devices or [d for d in shuffled if _holds(d, job.label)][:1]
    if not first:
        raise Unavailable("no device that holds the class is online")
    size = min(math.ceil(profile.participation * len(present)), env.recipe.devices_per_round)
    names = {device.name for device in first}
    others = [device for device in shuffled if device.name not in names]
    return first + others[: max(size - len(first), bool(job.devices))]


def _holds(device: Participant, index: int | None) -> bool:
    return index is not None and index < len(device.class_counts) and device.class_counts[index] > 0
