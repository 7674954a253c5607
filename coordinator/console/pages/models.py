"""Training, and the choice between a held model and the one in service."""

import re

from starlette.responses import Response

from coordinator import reports
from coordinator.console.paging import Pager
from coordinator.console.visit import Question, Visit
from coordinator.service.schedule import schedule_in_words
from coordinator.store.records import Run
from protocol.errors import WrongState

_LOSSES_TOLD, _LISTED = 3, 10
_UNDOABLE = re.compile(r"training run \d+")  # as a release's cause; the ledger has the last word


def show(visit: Visit) -> Response:
    overview, runs = visit.overview, visit.store.runs
    fleet, queue = overview.fleet, runs.unfinished()
    latest = queue[0] if queue else runs.get(runs.next_number() - 1)
    return visit.show(
        "models.html",
        fleet=fleet,
        run=reports.run(latest) if latest else None,
        fate=_fate(latest) if latest else "",
        schedule=schedule_in_words(fleet.schedule) if fleet.schedule else "",
        queued=len(queue[1:]),
        takes_rounds=visit.store.recipe.rounds > 1,
        may_roll_back=bool(_UNDOABLE.fullmatch(fleet.model.cause)),
        sites=Pager.of(
            fleet.evaluation.sites if fleet.evaluation else [], visit.query, "sites", _LISTED
        ),
        releases=Pager.of(list(overview.models.values())[::-1], visit.query, "releases", _LISTED),
        classes=Pager.of(overview.classes, visit.query, "classes", _LISTED),
    )


def train(visit: Visit) -> Response:
    choices = {name: visit.flag(name) for name in ("hold", "from_scratch")}
    visit.perform("train", rounds=visit.text("rounds") or None, **choices)
    return visit.go("/models")


def schedule(visit: Visit) -> Response:
    kept = visit.perform("schedule", every=visit.text("every") or None)
    return visit.go("/models", "The schedule is set." if kept else "Nothing is scheduled.")


def evaluate(visit: Visit) -> Response:
    return visit.go("/models", visit.perform("evaluate").basis)


def promote(visit: Visit) -> Response:
    """Unless it is a switch or has been judged worse, it can be undone and needs no question."""
    word, held, evaluation = _held_run(visit), visit.store.held, visit.overview.fleet.evaluation
    losers = [site for site in (evaluation.sites if evaluation else []) if site.losses]
    is_switch = bool(held and held.design)
    if visit.has_typed(word) or (visit.text("held") == word and not (is_switch or losers)):
        return visit.go("/models", f"Model {visit.perform('promote').version} is in service.")
    effects = [
        f"Every site gets the model of {word} in place of model {_in_service(visit)}.",
        *(f"At {site.name}, {'; '.join(site.losses)}." for site in losers[:_LOSSES_TOLD]),
        *[f"It is clearly worse at {len(losers):,} sites in all."] * (len(losers) > _LOSSES_TOLD),
        "A switch cannot be rolled back."
        if is_switch
        else "Until the next change, it can be rolled back.",
    ]
    return visit.ask(Question(f"Promote {word}?", effects, word, "Promote", "/models", is_switch))


def discard(visit: Visit) -> Response:
    if visit.has_typed(word := _held_run(visit)):
        visit.perform("discard")
        return visit.go("/models", f"The model of {word} is discarded.")
    effects = [
        f"The held model of {word} is deleted.",
        f"Model {_in_service(visit)} stays in service.",
    ]
    return visit.ask(Question(f"Discard {word}?", effects, word, "Discard", "/models"))


def roll_back(visit: Visit) -> Response:
    if visit.has_typed(version := _in_service(visit)):
        model = visit.perform("rollback")
        return visit.go("/models", f"Model {model.version} is a {model.cause}.")
    effects = [
        f"Model {version}, from {visit.store.release.cause}, is deleted.",
        "Every site gets the model from before it, under a new version.",
        *["The held model is deleted too."] * bool(visit.store.held),
    ]
    return visit.ask(Question(f"Roll back {version}?", effects, version, "Roll back", "/models"))


def _fate(run: Run) -> str:
    """Its note as a sentence."""
    if run.state == "published":
        return f"It led to {run.note}"
    if run.state == "discarded":
        return f"It was discarded{' ' if run.note.startswith('by ') else ': '}{run.note}"
    return run.note[:1].upper() + run.note[1:]


def _held_run(visit: Visit) -> str:
    """It is part of each answer, so that an old page cannot settle a newer run."""
    if (held := visit.store.held) is None:
        raise WrongState("no model is held any more")
    return f"run {held.run}"


def _in_service(visit: Visit) -> str:
    return str(visit.store.release.entry.version)
