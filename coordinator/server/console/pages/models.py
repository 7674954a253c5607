"""Training, and the choice between a held model and the one in service."""

import re

from starlette.responses import Response

from coordinator.operations.training import Discard, Evaluate, Promote, Rollback, Schedule, Train
from coordinator.server.console.context import Page, Pager, Question, RequestContext
from coordinator.status import reports, site_reports
from coordinator.store.records import Run
from protocol.errors import WrongState

_LOSSES_TOLD, _LISTED = 3, 10
_UNDOABLE = re.compile(r"training run \d+")  # as a release's cause; the ledger has the last word


def show(context: RequestContext) -> Response:
    overview, runs = context.overview, context.store.runs
    fleet, queue = overview.fleet, runs.unfinished()
    latest = queue[0] if queue else runs.get(runs.next_number() - 1)
    return context.show(
        "models.html",
        fleet=fleet,
        run=reports.run(latest) if latest else None,
        fate=_fate(latest) if latest else "",
        schedule=fleet.schedule.in_words() if fleet.schedule else "",
        queued=len(queue[1:]),
        takes_rounds=context.store.recipe.rounds > 1,
        may_roll_back=bool(_UNDOABLE.fullmatch(fleet.model.cause)),
        sites=Pager.of(
            fleet.evaluation.sites if fleet.evaluation else [], context.query, "sites", _LISTED
        ),
        releases=Pager.of(list(overview.models.values())[::-1], context.query, "releases", _LISTED),
        classes=Pager.of(overview.classes, context.query, "classes", _LISTED),
    )


def train(context: RequestContext) -> Response:
    rounds, hold = context.number("rounds"), context.flag("hold")
    if question := context.ask_about_held("Train", "/models"):
        return question
    context.run(Train(context.flag("from_scratch"), rounds=rounds, hold=hold))
    return context.go("/models")


def schedule(context: RequestContext) -> Response:
    kept = context.run(Schedule(None if context.flag("off") else context.text("every")))
    return context.go("/models", "The schedule is set." if kept else "Nothing is scheduled.")


def evaluate(context: RequestContext) -> Response:
    found = context.run(Evaluate())
    context.cache.refresh()
    return context.go("/models", found.basis)


def promote(context: RequestContext) -> Response:
    if context.has_typed(word := _held_run(context)):
        return context.go("/models", f"Model {context.run(Promote()).version} is in service.")
    store = context.store
    held, evaluation = store.held, site_reports.evaluation(store)
    losers = [site for site in evaluation.sites if site.losses]
    effects = [
        f"Every site gets the model of {word} in place of model {_in_service(context)}.",
        *(f"At {site.name}, {'; '.join(site.losses)}." for site in losers[:_LOSSES_TOLD]),
    ]
    if len(losers) > _LOSSES_TOLD:
        effects.append(f"It is clearly worse at {len(losers):,} sites in all.")
    if held and (note := store.runs[held.run].note) and not losers:
        effects.append(note)
    if is_switch := bool(held and held.spec):
        ending = "A switch cannot be rolled back."
    else:
        ending = "Until the next change, it can be rolled back."
    effects += [*evaluation.gaps(), ending]
    return context.ask(Question(f"Promote {word}?", effects, word, "Promote", "/models", is_switch))


def discard(context: RequestContext) -> Response:
    if context.has_typed(word := _held_run(context)):
        context.run(Discard())
        return context.go("/models", f"The model of {word} is discarded.")
    effects = [
        f"The held model of {word} is deleted.",
        f"Model {_in_service(context)} stays in service.",
    ]
    return context.ask(Question(f"Discard {word}?", effects, word, "Discard", "/models"))


def roll_back(context: RequestContext) -> Response:
    if context.has_typed(version := _in_service(context)):
        model = context.run(Rollback())
        return context.go("/models", f"Model {model.version} is a {model.cause}.")
    effects = [
        f"Model {version}, from {context.store.release.cause}, is deleted.",
        "Every site gets the model from before it, under a new version.",
    ]
    if context.store.held:
        effects.append("The held model is deleted too.")
    return context.ask(Question(f"Roll back {version}?", effects, version, "Roll back", "/models"))


def _fate(run: Run) -> str:
    """Its note as a sentence."""
    if run.state == "published":
        return f"It led to {run.note}"
    if run.state == "discarded":
        return f"It was discarded{' ' if run.note.startswith('by ') else ': '}{run.note}"
    return run.note[:1].upper() + run.note[1:]


def _held_run(context: RequestContext) -> str:
    """It is part of each answer, so that an old page cannot settle a newer run."""
    if (held := context.store.held) is None:
        raise WrongState("no model is held any more")
    return f"run {held.run}"


def _in_service(context: RequestContext) -> str:
    return str(context.store.release.entry.version)


PAGES = [
    Page("GET /models", show),
    Page("POST /models/train", train, show),
    Page("POST /models/schedule", schedule, show),
    Page("POST /models/evaluate", evaluate, show, is_slow=True),
    Page("POST /models/promote", promote, show),
    Page("POST /models/discard", discard, show),
    Page("POST /models/rollback", roll_back, show),
]
