"""Commands for an incident: find who taught a wrong answer, and try life without them."""

from msgspec.structs import replace

from coordinator.extras import require_extra
from coordinator.fleet import bans
from coordinator.incidents import blame, trials
from coordinator.operations.command import Command, Context, Names, Spec, Word, Words
from coordinator.operations.removal import Deletion, Erase, Forget
from coordinator.operations.uploads import Upload
from coordinator.requests import pipeline
from coordinator.service import amendments
from coordinator.status import reports
from coordinator.status.reports import ModelReport
from coordinator.store.folder import Store
from coordinator.store.queries import Evaluation
from coordinator.unlearning.registry import configured
from protocol.errors import InvalidInput, WrongState
from protocol.model.encoder import Flows


class Blame(Command[blame.BlameReport], frozen=True):
    """Rank the devices by their share of a mistake."""

    spec = Spec("blame", "POST /incidents/blame")

    flows: Upload
    should_be: Word | None = None

    def run(self, context: Context) -> blame.BlameReport:
        sample, _ = _sample(context.store, self.flows)
        return blame.blame(context.store, sample, self.should_be, context.compute)


class Trial(Command[trials.TrialReport], frozen=True):
    """Try a removal, and deploy nothing."""

    spec = Spec("trial", "POST /incidents/trial")

    devices: Words = []
    label: Word | None = None
    addresses: Words = []
    since: Word | None = None
    until: Word | None = None
    time_zone: Word | None = None
    flows: Upload | None = None
    method: Word = "auto"

    def run(self, context: Context) -> trials.TrialReport:
        store, removal = context.store, self._removal()
        for member in (m for m in map(store.member, self.devices) if m.state != "active"):
            raise WrongState(f"{member.name} is {member.state}, so there is nothing to try")
        sample = None if self.flows is None else _sample(store, self.flows)
        with pipeline.receive(store, removal.intake(context), dry_run=True) as asked:
            trial = trials.plan(store, asked)
        if context.is_served:
            trial = context.ask_devices(trial)
        else:
            require_extra()
            from coordinator.service.loop import Service

            methods = configured(own=context.methods)
            Service.alone(store, context.compute, methods).answer_query(trial)
        return trials.report(store, trial, sample)

    def _removal(self) -> Deletion:
        erases = bool(self.addresses) or (self.since, self.until) != (None, None)
        if bool(self.devices or erases) == (self.label is not None):
            raise InvalidInput("name a list of devices, a class or flows to try the model without")
        if not erases:
            return Forget(self.devices, self.label, self.method)
        where, when = self.addresses, (self.since, self.until)
        return Erase(where, *when, self.devices, time_zone=self.time_zone, method=self.method)


class Pause(Command[ModelReport], frozen=True):
    """Keep devices out of training and of the gate."""

    spec = Spec("pause", "POST /devices/pause", logs=("names",), for_groups=True)

    names: Names

    def run(self, context: Context) -> ModelReport:
        return _set_paused(context, self.names, paused=True)


class Resume(Command[ModelReport], frozen=True):
    """End a pause."""

    spec = Spec("resume", "POST /devices/resume", logs=("names",), for_groups=True)

    names: Names

    def run(self, context: Context) -> ModelReport:
        return _set_paused(context, self.names, paused=False)


def _set_paused(context: Context, names: list[str], *, paused: bool) -> ModelReport:
    store = context.store
    before, warnings = store.release, reports.hold_warning(store)
    amendments.set_paused(store, names, paused=paused)
    bans.record(store)
    if store.release != before and context.is_served:
        store.queries.ask(Evaluation())
    return replace(reports.model(store.release), warnings=[] if store.held else warnings)


def _sample(store: Store, flows: Upload) -> tuple[Flows, list[int]]:
    with flows.as_source() as source:
        return blame.read_sample(source, store.model.encoder.schema)
