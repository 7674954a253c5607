"""Commands that improve the model: runs and their schedule, classes, rows and false alarms."""

from contextlib import ExitStack
from typing import Annotated

from msgspec import Meta, Struct, field
from msgspec.structs import replace

from coordinator.extras import require_extra
from coordinator.models import family_of
from coordinator.operations.command import Command, Context, Number, Queued, Spec, Word
from coordinator.operations.uploads import Local, Upload
from coordinator.requests import own_rows
from coordinator.service import amendments, publishing, schedule
from coordinator.status import reports, site_reports
from coordinator.status.reports import ModelReport, RunReport, ScheduleReport
from coordinator.status.site_reports import EvaluationReport
from coordinator.store import queries
from coordinator.store.records import Run
from coordinator.training import release
from edge_sdk.common.readers.admission import Added
from edge_sdk.common.readers.lines import refuse
from protocol.errors import InvalidInput, NotFound, RescindError, Unmet, WrongState
from protocol.origins import Calendar

MOST_ROUNDS = 10_000
_BAD_ROWS_TOLD = 10


class ShowRun(Command[RunReport], frozen=True):
    """Follow a training run."""

    spec = Spec("run", "GET /runs/{run}", "viewer")

    number: Number = field(name="run")

    def run(self, context: Context) -> RunReport:
        if (record := context.store.runs.get(self.number)) is None:
            raise NotFound(f"there is no training run {self.number}")
        return reports.run(record)


class Training(Queued[RunReport], frozen=True, kw_only=True):
    rounds: Number | None = None
    hold: bool = False

    def follow(self, work: RunReport) -> ShowRun:
        return ShowRun(work.number)

    def conclude(self, queued: RunReport, ended: RunReport) -> RunReport:
        run = f"training run {ended.number}"
        if ended.state == "held" and not self.hold:
            raise Unmet(
                f"{run} is held, and the model stays. {ended.note} See `rescind evaluate`, then "
                "`rescind promote` or `rescind discard`"
            )
        if ended.state in ("rejected", "failed", "discarded"):
            raise Unmet(f"{run} {ended.state}, and the model stays: {ended.note}")
        return replace(ended, warnings=queued.warnings)

    def _queue(self, context: Context, *, from_scratch: bool, switch_to: str = "") -> RunReport:
        store = context.store
        family = family_of(switch_to or store.network)
        usual = family.recipe(switch_to) if switch_to else store.recipe
        rounds = usual.rounds if self.rounds is None else self.rounds
        if not 1 <= rounds <= MOST_ROUNDS:
            raise InvalidInput(f"a run has 1 to {MOST_ROUNDS:,} rounds, not {rounds}")
        family.check_rounds(rounds)
        if context.will_wait:  # unlike a deletion, a run is not left for a later `serve` unasked
            context.require_service()
        with store.database.transaction():
            number = store.runs.next_number()
            run = Run(number, rounds, from_scratch, hold=self.hold, switch_to=switch_to)
            store.runs[number] = run
        return replace(reports.run(run), warnings=reports.hold_warning(store))


class Train(Training, frozen=True):
    """Queue a training run."""

    spec = Spec("train", "POST /runs/train", logs=("rounds", "from_scratch", "hold"))

    from_scratch: bool = False

    def run(self, context: Context) -> RunReport:
        return self._queue(context, from_scratch=self.from_scratch)


class Switch(Training, frozen=True):
    """Queue a run that trains another kind of model."""

    spec = Spec("switch", "POST /runs/switch", logs=("model", "rounds", "hold"))

    model: Word

    def run(self, context: Context) -> RunReport:
        store, name = context.store, self.model
        if ":" in name and context.author.is_remote:  # or a token could run any code here
            raise InvalidInput("a model of your own is imported, so switch to it on the server")
        if name == store.network:
            raise WrongState(f"the fleet has the model {name} already; see `train --from-scratch`")
        if not family_of(name).can_start_from(store.own_rows["seed"]):
            raise WrongState(f"{name} needs rows at the coordinator; `rescind data add` some first")
        return self._queue(context, from_scratch=True, switch_to=name)


class Schedule(Command[ScheduleReport | None], frozen=True):
    """Train that often if there are new rows, or never."""

    spec = Spec("schedule", "POST /runs/schedule", logs=("every",))

    every: Word | None

    def run(self, context: Context) -> ScheduleReport | None:
        schedule.set_period(context.store, self.every)
        return reports.schedule(context.store)


class Evaluate(Command[EvaluationReport], frozen=True):
    """Have each site judge the model in service, and the held one, now."""

    spec = Spec("evaluate", "POST /models/evaluate")

    def run(self, context: Context) -> EvaluationReport:
        if context.is_served:
            context.ask_devices(queries.Evaluation())
        return site_reports.evaluation(context.store)


class Promote(Command[ModelReport], frozen=True):
    """Put the held model in service."""

    spec = Spec("promote", "POST /models/promote", logs=())

    def run(self, context: Context) -> ModelReport:
        publishing.promote(context.store)
        return reports.model(context.store.release)


class Discard(Command[RunReport], frozen=True):
    """Delete the held model."""

    spec = Spec("discard", "POST /models/discard", logs=())

    def run(self, context: Context) -> RunReport:
        return reports.run(publishing.discard(context.store))


class Rollback(Command[ModelReport], frozen=True):
    """Undo the last training run."""

    spec = Spec("rollback", "POST /models/rollback", logs=())

    def run(self, context: Context) -> ModelReport:
        amendments.roll_back(context.store)
        return reports.model(context.store.release)


class LimitFalseAlarms(Command[ModelReport], frozen=True):
    """Set the budget of false alarms, or none."""

    spec = Spec("limit_false_alarms", "POST /models/false-alarms", logs=("percent", "from_sites"))

    percent: float | None
    from_sites: bool = False

    def run(self, context: Context) -> ModelReport:
        store, sites = context.store, None
        if self.percent is not None:
            has_too_few = release.own_benign_rows(store) < release.rows_needed(self.percent)
            if self.from_sites or (has_too_few and context.is_served):
                context.require_service()
                sites = context.ask_devices(queries.Calibration(self.percent))
        amendments.set_budget(store, self.percent, sites)
        return reports.model(store.release)


class AddClass(Command[ModelReport], frozen=True):
    """Make room in the model for a new class."""

    spec = Spec("add_class", "POST /classes/add", logs=("name", "benign"))

    name: Word
    benign: bool = False

    def run(self, context: Context) -> ModelReport:
        require_extra()
        amendments.add_class(context.store, self.name, benign=self.benign)
        return reports.model(context.store.release)


class AddedRows(Struct, frozen=True):
    added: Added
    bad_rows: list[str]  # the first few


class AddRows(Command[AddedRows], frozen=True):
    """Store more rows of the coordinator's own."""

    spec = Spec("add_rows", "POST /rows/add", logs=("label", "again", "relabel", "check_only"))

    source: Upload
    label: Word | None = None
    alerts: Annotated[list[Upload], Meta(max_length=64)] = []
    skip_bad_rows: bool = False
    again: bool = False
    time_zone: Word | None = None
    dates: Word | None = None
    relabel: bool = False
    check_only: bool = False

    def run(self, context: Context) -> AddedRows:
        calendar, told = Calendar.of(self.time_zone, self.dates), list[str]()

        def skip(problem: RescindError) -> None:
            if len(told) < _BAD_ROWS_TOLD:
                told.append(str(problem).removeprefix(f"{source}, "))

        callers = self.source.on_bad_row if isinstance(self.source, Local) else None
        on_bad_row = callers or (skip if self.skip_bad_rows else refuse)
        with self.source.as_source() as source, ExitStack() as files:
            alerts = [files.enter_context(each.as_file()) for each in self.alerts]
            added = own_rows.add(
                context.store,
                source,
                self.label,
                alerts,
                on_bad_row,
                self.again,
                calendar,
                self.relabel,
                self.check_only,
            )
        return AddedRows(added, told)
